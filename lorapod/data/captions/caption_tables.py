"""The captions in all of a dataset's tables and JSON files, and what to say about those that are not used.

Only metadata.csv, metadata.tsv and metadata.jsonl are sure to hold captions. Any other file may be unrelated, so it
stops a job only if it is about the pictures, and one of them is left without a caption.
"""

import collections
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator

from lorapod.core.advice import param_name
from lorapod.core.unicode import replace_invalid
from lorapod.data.captions import metadata
from lorapod.data.captions.caption_columns import ABOUT_CAPTIONS, NoCaptionsError, UnclearTableError
from lorapod.data.listing import TABLE_NAMES, Listing
from lorapod.data.pairs import NameIndex
from lorapod.data.walk import composed, folded, plain_name, stem_of

NOT_USED = "another file has a different caption for the same image, and that one is used"
# finetrainers and CogVideoX list the files in one text file, and their captions in another.
_CAPTION_LIST = re.compile(r"(prompt|caption)s?\.txt", re.IGNORECASE)
_FILE_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_KOHYAS_LAST_TABLE = "meta_lat.json"  # its scripts leave their earlier tables beside this one
_NAMES_TO_LOOK_FOR = 50
_NAMES_NO_IMAGE = "names none of the images, so no caption is read from it: if it has captions, add their file names"


class _Rows:
    """The rows of one or more tables. A row may name its file with or without its folders and its suffix."""

    def __init__(self, captions: dict[str, str], tables: "CaptionTables") -> None:
        self.captions = captions
        self.index = NameIndex((key, name) for name in captions for key in (name, f"/{posixpath.basename(name)}"))
        self._tables = tables

    def find(self, picture: str) -> str | None:
        rows = self.index.find(picture, stem_of(picture)) or self._row_in_another_folder(picture)
        return self.captions[rows[0]] if rows else None

    def _row_in_another_folder(self, picture: str) -> list[str]:
        """Find the one row that names this picture under another folder, such as one on its author's machine."""
        keys = (f"/{posixpath.basename(base)}" for base in (picture, stem_of(picture)))
        rows = [row for row in self.index.peek(*keys) if row not in self._tables.all_media]
        if self._tables.stem_counts[_folded_stem(picture)] > 1:  # then its folders must agree too
            ends = (f"/{folded(picture)}", f"/{folded(stem_of(picture))}")
            rows = [row for row in rows if folded(row).endswith(ends)]
        return self.index.find(rows[0]) if len(rows) == 1 else []


class CaptionTables:
    """A dataset's tables. One that stops the job is added to the listing's bad files.

    `read` takes a file's name and path, and returns its text or raises ValueError.
    """

    def __init__(self, listing: Listing, read: Callable[[str, str], str], most_rows: int) -> None:
        self.listing = listing
        self.all_media = {*listing.media, *listing.neighbours}
        self.stem_counts = collections.Counter(map(_folded_stem, self.all_media))
        self.line_lists: set[str] = set()  # the text files that are halves of a table, and no picture's caption
        self._read = read
        self._most_rows = most_rows
        self._names = [posixpath.basename(name) for name in listing.media if name not in listing.unknown]
        names = [*self._names, *map(posixpath.basename, listing.neighbours)]
        self._bases = {folded(base) for name in names for base in (name, stem_of(name))}
        self._unread: dict[str, str] = {}  # -> what finishes the sentence "<file> ..."
        self._unclear: set[str] = set()  # those of `_unread` that a picture without a caption would need
        self._used: set[str] = set()
        self._overruled: set[str] = set()
        self._others: dict[str, _Rows] = {}
        self._controls: dict[str, str] = {}  # file -> the table that calls it a control image
        self._metadata_rows: dict[str, str] = {}
        self._sidecars: dict[str, str] = {}  # file -> its caption

        own_names = {folded(base) + ".json" for name in self.all_media for base in (name, stem_of(name))}
        for name in sorted(listing.tables):
            self._load(name, is_sidecar=folded(name) in own_names)
        self._load_line_lists()
        self._metadata = _Rows(self._metadata_rows, self)
        self._control_rows = _Rows(self._controls, self)
        self._sidecar_index = NameIndex((name, name) for name in self._sidecars)
        self._tables_by_base = collections.defaultdict(set)  # so that a picture is not looked up in every table
        for name, rows in self._others.items():
            for file in rows.captions:
                self._tables_by_base[folded(posixpath.basename(file))].add(name)
        for picture in listing.neighbours:  # so that their rows are no orphans
            self._captions_by_table(picture)
            self._metadata.find(picture)

    def caption_of(self, picture: str, own_caption: str) -> str:
        """Return `own_caption`, which is from a text file, or else the picture's best caption in a table, or ""."""
        found, rows = self._captions_by_table(picture)
        found |= {name: caption for name, caption in rows.items() if posixpath.basename(name) == _KOHYAS_LAST_TABLE}

        metadata_caption = self._metadata.find(picture)
        caption = own_caption or metadata_caption or next(filter(None, found.values()), "")
        if not caption and len(set(rows.values())) > 1:
            first, *others = rows
            other = next(name for name in others if rows[name] != rows[first])
            problem = f"and {other} give {picture} different captions: remove one of these tables"
            self.listing.bad.setdefault(first, problem)
        caption = caption or next(iter(rows.values()), "")
        for name, candidate in (found | rows).items():
            if candidate:
                (self._used if candidate.split() == caption.split() else self._overruled).add(name)
        if not caption:
            self._refuse_what_it_needed(picture)
        return caption

    @property
    def missing_files(self) -> frozenset[str]:
        """The pictures that a table names, but that do not exist."""
        return frozenset(name for rows in (self._metadata, *self._others.values()) for name in rows.index.unused)

    def left_out(self) -> Iterator[tuple[str, str]]:
        """Yield the files and rows whose captions are not trained, each with a reason."""
        for name, problem in self._unread.items():
            if name not in self.listing.bad:
                yield name, f"the file {problem}"
        for name in self._overruled - self._used:
            yield name, NOT_USED
        for name in self._sidecar_index.unused:
            yield name, "this caption matches no image: give it the same name as its image"
        for name in self.missing_files:
            if name.endswith(metadata.NO_FILE_NAME):
                yield name, "this caption belongs to no image: fill in its file name"
            else:
                yield name, "the metadata table names this file, but the dataset has no such image"

    def _captions_by_table(self, picture: str) -> tuple[dict[str, str], dict[str, str]]:
        """Return the picture's caption in its own JSON file, and those in the other tables, each by its file."""
        sidecars = self._sidecar_index.find(f"{picture}.json", f"{stem_of(picture)}.json")
        bases = (folded(posixpath.basename(picture)), _folded_stem(picture))
        tables = sorted({name for base in bases for name in self._tables_by_base.get(base, ())})
        rows = {name: self._others[name].find(picture) for name in tables}
        own = {name: self._sidecars[name] for name in sidecars[:1]}
        return own, {name: caption for name, caption in rows.items() if caption}

    def _refuse_what_it_needed(self, picture: str) -> None:
        while self._unclear:
            name = self._unclear.pop()
            self.listing.bad[name] = self._unread[name]
        table = self._control_rows.find(picture)
        if table:
            self.listing.bad.setdefault(
                table,
                f"names {picture} as a control image, but a table cannot pair images: give the control images a "
                f"folder of their own, and their targets' names, and set {param_name('control_path')} to that folder",
            )

    def _is_file(self, text: str) -> bool:
        return folded(plain_name(posixpath.basename(metadata.relative_name(text)))) in self._bases

    def _load(self, name: str, *, is_sidecar: bool) -> None:
        is_metadata = posixpath.basename(name).lower() in TABLE_NAMES
        text = ""
        try:
            text = self._read(name, self.listing.tables[name])
            if is_sidecar:
                self._sidecars[name] = _valid(metadata.read_sidecar(text)) if text.strip() else ""
            elif is_metadata:
                self._add_rows(name, metadata.read_rows(name, text, self._is_file), self._metadata_rows)
            else:
                self._add_table(name, metadata.read_rows(name, text, self._is_file))
        except ValueError as problem:
            self._unread[name] = str(problem)
            if is_sidecar or isinstance(problem, NoCaptionsError):
                return
            is_unclear = isinstance(problem, UnclearTableError)
            if is_metadata and not is_unclear:
                self.listing.bad[name] = str(problem)
            elif is_metadata or (self._mentions_a_picture(text) and (is_unclear or ABOUT_CAPTIONS.search(name))):
                self._unclear.add(name)
            elif not self._mentions_a_picture(text) and text and not is_unclear:
                self._unread[name] = _NAMES_NO_IMAGE

    def _mentions_a_picture(self, text: str) -> bool:
        return any(name in text for name in self._names[:_NAMES_TO_LOOK_FOR])

    def _load_line_lists(self) -> None:
        paths = self.listing.captions
        for name in sorted(paths):
            folder, base = posixpath.split(name)
            if not _CAPTION_LIST.fullmatch(base) or _folded_stem(name) in self._bases:
                continue
            lists = (posixpath.join(folder, file_list) for file_list in _FILE_LISTS)
            files = next((other for other in lists if other in paths and _folded_stem(other) not in self._bases), None)
            if files is None:
                continue
            self.line_lists |= {name, files}
            try:
                texts = (self._read(files, paths[files]), self._read(name, paths[name]))
                self._add_table(name, metadata.read_line_lists(*texts))
            except ValueError as problem:
                self._unread[name] = str(problem)
                self._unclear.add(name)

    def _add_table(self, name: str, rows: Iterable[metadata.Row]) -> None:
        captions: dict[str, str] = {}
        self._add_rows(name, rows, captions)
        if not any(map(self._is_file, captions)):
            raise NoCaptionsError(_NAMES_NO_IMAGE)
        self._others[name] = _Rows(captions, self)

    def _add_rows(self, table: str, rows: Iterable[metadata.Row], captions: dict[str, str]) -> None:
        for file, text in rows:
            key = posixpath.normpath(posixpath.join(posixpath.dirname(table), plain_name(file)))
            if text is None:
                self._controls[key] = table
                continue
            caption = _valid(text)
            if caption and (captions.get(key) or caption) != caption:
                raise ValueError(f"gives {plain_name(file)} two different captions: remove one of the rows")
            captions[key] = caption or captions.get(key, "")
            if len(captions) > self._most_rows:
                raise ValueError(
                    f"has more than {self._most_rows:,} rows: remove the rows of files that are not in this dataset"
                )


def _valid(caption: str) -> str:
    return composed(replace_invalid(caption))  # JSON can hold half of an emoji


def _folded_stem(name: str) -> str:
    return folded(stem_of(posixpath.basename(name)))
