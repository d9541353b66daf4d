"""Finding each picture's caption: in a file beside it, or else in a table."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from lorapod.config.schema import DatasetConfig
from lorapod.core.limits import DatasetLimits
from lorapod.core.unicode import replace_invalid
from lorapod.data.captions import metadata
from lorapod.data.captions.caption_tables import NOT_USED, CaptionTables
from lorapod.data.captions.text import decode_text
from lorapod.data.listing import Listing
from lorapod.data.pairs import NameIndex
from lorapod.data.walk import composed, folded, stem_of

_TABLE_BYTES = 2**25  # a table is read whole, at about ten times its size in memory
_CAPTION_FORMATS = frozenset({".tags", ".tag", ".cap", ".captions", ".text", ".prompt", ".desc", ".wd14", ".booru"})
# These may hold anything, so they count only if they are named after a picture, or as a list of captions.
_TEXT_FORMATS = frozenset(
    {"", ".md", ".yaml", ".yml", ".toml", ".xml", ".xmp", ".html", ".srt", ".vtt", ".ass", ".json5", ".jsonc", ".arrow"}
)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # left by a script whose output was meant for a terminal
_FOR_ALL = re.compile(r"(all[ _-])?(captions?|prompts?|descriptions?|labels|tags|metadata)", re.IGNORECASE)
_ONE_FILE_FOR_ALL = (
    "one text file for all images is not read: give each image its own, or make it a CSV table with the columns "
    '"file_name" and "text"'
)


def caption_suffixes(dataset: DatasetConfig) -> tuple[str, ...]:
    """List the suffixes of caption files, best first. Windows hides suffixes, so people type a second .txt."""
    return tuple(dict.fromkeys((f".{dataset.caption_ext.lower().lstrip('.')}", ".txt", ".caption", ".txt.txt")))


class CaptionReader:
    def __init__(self, listing: Listing, suffixes: tuple[str, ...], limits: DatasetLimits) -> None:
        self._listing = listing
        self._suffixes = suffixes
        self._limits = limits
        self.guessed: dict[str, str] = {}  # file -> encoding
        self.used: dict[str, str] = {}  # picture -> the file that its caption came from
        self._overruled: set[str] = set()  # the files whose caption lost to another file's
        table_bytes = max(_TABLE_BYTES, limits.caption_bytes)
        self._tables = CaptionTables(listing, lambda name, path: self._read(name, path, table_bytes), limits.files)
        self._files = NameIndex((name, name) for name in sorted(listing.captions.keys() - self._tables.line_lists))

    def of(self, picture: str) -> str:
        """Return a picture's caption, or "". Raises ValueError, whose text finishes "<picture> ..."."""
        # Every match is looked up before one is read, so that none of them counts as an orphan.
        files = []
        for suffix in self._suffixes:
            for base in (picture, stem_of(picture)):
                files += self._files.find(base + suffix)[:1]
        try:
            own_caption = self._first_caption(picture, files)
        except ValueError:
            self._tables.caption_of(picture, "unreadable")  # so that its rows are no orphans either
            raise
        caption = self._tables.caption_of(picture, own_caption)
        if not own_caption and len(caption.encode()) > self._limits.caption_bytes:
            raise ValueError(f"has a caption that {_too_long(self._limits.caption_bytes)}")
        return tidy_caption(caption)

    @property
    def missing_files(self) -> frozenset[str]:
        """Return the pictures that a table names, but that do not exist."""
        return self._tables.missing_files

    def is_orphan(self, name: str) -> bool:
        """Return whether a caption file matches none of the pictures that were asked for."""
        return name in self._files.unused

    def orphans(self) -> Iterator[tuple[str, str]]:
        """Yield the files and rows that look like captions, but that no picture has got, each with a reason."""
        for name in self._files.unused:
            reason = "this caption matches no image: give it the same name as its image"
            yield name, _ONE_FILE_FOR_ALL if _FOR_ALL.fullmatch(stem_of(posixpath.basename(name))) else reason
        for name in self._overruled.difference(self.used.values()):
            yield name, NOT_USED
        yield from self._tables.left_out()
        yield from self._other_formats()

    def _first_caption(self, picture: str, files: list[str]) -> str:
        """Return the first of the files' captions that is not blank."""
        for index, name in enumerate(files):
            try:
                caption = self._caption_in(name)
            except ValueError as problem:
                raise ValueError(f"has a caption, {name}, that {problem}") from None
            if caption:
                self.used[picture] = name
                if name != f"{picture}.txt":  # lorapod writes that file in order to overrule the others
                    self._overruled.update(other for other in files[index + 1 :] if self._differs(other, caption))
                return caption
        return ""

    def _caption_in(self, name: str) -> str:
        text = self._read(name, self._listing.captions[name], self._limits.caption_bytes).strip()
        if name.lower().endswith(".json"):  # by caption_ext; some models are trained on the JSON itself
            with contextlib.suppress(ValueError):
                return composed(replace_invalid(metadata.read_sidecar(text)))
        return text

    def _differs(self, name: str, caption: str) -> bool:
        try:
            return self._caption_in(name) not in ("", caption)
        except ValueError:
            return True

    def _other_formats(self) -> Iterator[tuple[str, str]]:
        """Yield the files that may hold captions in a format that is not read."""
        media = self._listing.media
        unknown = self._listing.unknown
        bases = {folded(base) for name in media if name not in unknown for base in (name, stem_of(name))}
        for name in unknown:
            stem = stem_of(name)
            suffix = name[len(stem) :].lower()
            is_named_so = bool(
                {folded(stem), folded(stem_of(stem))} & bases or _FOR_ALL.fullmatch(posixpath.basename(stem))
            )
            if suffix in _CAPTION_FORMATS or (suffix in _TEXT_FORMATS and is_named_so):
                yield name, f"captions are not read from {suffix} files: if it has one, save that as a .txt file"

    def _read(self, name: str, path: str, most_bytes: int) -> str:
        try:
            if Path(path).stat().st_size > most_bytes:
                raise ValueError(_too_long(most_bytes))
            data = Path(path).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot be read ({error.strerror}): check its permissions") from None
        try:
            text, guessed = decode_text(data)
        except ValueError:
            raise ValueError("is not text: save it as plain text in UTF-8") from None
        if text.startswith("{\\rtf"):
            raise ValueError("is rich text: in TextEdit, choose Format > Make Plain Text")
        if guessed:
            self.guessed[name] = guessed
        return text


def tidy_caption(caption: str) -> str:
    """Remove characters that an editor does not show, but that a tokenizer would see."""
    caption = _COLOUR_CODE.sub("", caption)
    return "\n".join(line.rstrip() for line in caption.replace("\xa0", " ").replace("\0", "").split("\n"))


def _too_long(most_bytes: int) -> str:
    return f"is over the limit of {most_bytes / 1024:,.0f} KB: shorten it"
