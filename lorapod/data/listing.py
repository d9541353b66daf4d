"""A folder's files by kind. Nothing is decoded here."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.core.allowed_paths import OUTSIDE_ALLOWED_ROOTS, is_allowed
from lorapod.core.errors import JobError
from lorapod.core.limits import DatasetBudget
from lorapod.core.settings import Settings
from lorapod.data.media import images, video
from lorapod.data.walk import composed, stem_of, walk
from lorapod.formats.output_folder import is_preview

_RAW = "RAW files are not read: export them as JPEG"
# The suffix of a file that is left out -> the reason.
_UNREAD = {
    **dict.fromkeys((".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"), _RAW),
    **dict.fromkeys(
        (".psd", ".jxl", ".svg", ".pdf", ".exr", ".tga", ".jp2"), "this format is not supported: export it as PNG"
    ),
    **dict.fromkeys(
        (".ppm", ".pgm", ".qoi", ".pcx", ".hdr", ".dpx", ".dds", ".jxr", ".xcf", ".kra", ".psb"),
        "this format is not supported: export it as PNG",
    ),
    **dict.fromkeys(
        (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), "an archive inside a folder is not unpacked: unpack it first"
    ),
    **dict.fromkeys((".rtf", ".docx", ".doc", ".pages", ".odt"), "captions must be plain text: save it as .txt"),
    **dict.fromkeys((".xlsx", ".numbers", ".ods"), "spreadsheets are not read: save it as metadata.csv"),
    ".parquet": "a parquet file inside a folder is not read: give that file itself as the dataset",
    ".icloud": "iCloud has not downloaded this file: download it, and then send the folder again",
}
# The caches that kohya's trainer and musubi-tuner write beside the images, and their LoRAs.
TABLE_NAMES = frozenset({"metadata.jsonl", "metadata.csv", "metadata.tsv"})  # these must be tables of captions
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".ndjson"})  # these may be
_CACHES = (".npz", ".safetensors", "metadata_cache.json")
_MEDIA = images.SUFFIXES | video.SUFFIXES
KNOWN_SUFFIXES = {*_MEDIA, *_UNREAD}  # such a file is either decoded, or left out with a reason


@dataclass
class Listing:
    """A folder's files. Keys are names relative to the folder, and values are full paths unless noted."""

    media: dict[str, str] = field(default_factory=dict)  # in order
    unknown: set[str] = field(default_factory=set)  # those of `media` whose suffix is neither a picture's nor a clip's
    captions: dict[str, str] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # -> the reason
    bad: dict[str, str] = field(default_factory=dict)  # -> what finishes the sentence "<file> ..."
    tomls: dict[str, str] = field(default_factory=dict)
    neighbours: set[str] = field(default_factory=set)  # the pictures of another subset, which `tables` may name too

    @property
    def pictures(self) -> list[str]:
        """The names of the media that has a picture's or a clip's suffix."""
        return [name for name in self.media if name not in self.unknown]

    def only(self, is_wanted: Callable[[str], bool]) -> "Listing":
        """Return the part of the listing whose names are wanted."""
        part = Listing()
        for kind, files in vars(self).items():
            names = filter(is_wanted, files)
            getattr(part, kind).update({name: files[name] for name in names} if isinstance(files, dict) else names)
        return part


def list_folder(
    settings: Settings,
    root: Path,
    caption_suffixes: Collection[str] = (),
    leave_out: Collection[Path] = (),
    *,
    prefix: str = "",
    subfolders: bool = True,
) -> Listing:
    """List the files below `root`, with `prefix` before each name. The folders in `leave_out` are not entered."""
    listing = Listing()
    budget = DatasetBudget(settings.limits)
    closed = set(leave_out)  # folders that are not entered
    try:
        for relative_name, entry in walk(root, closed):
            name = prefix + relative_name
            budget.spend(files=1)
            if not subfolders and entry.is_dir():
                closed.add(Path(entry.path))
            elif entry.is_symlink() and not is_allowed(Path(entry.path), settings.allowed_roots):
                closed.add(Path(entry.path))
                listing.bad[name] = f"is a link to something that {OUTSIDE_ALLOWED_ROOTS}: replace it with a copy"
            elif entry.is_file():
                budget.spend(size=entry.stat().st_size)
                _classify(listing, name, entry, caption_suffixes)
            elif not entry.is_dir():
                listing.bad[name] = "is a broken link or not a regular file: replace or remove it"
    except OSError as error:
        raise JobError(
            "dataset", f"{error.filename} cannot be read ({error.strerror}). Check its permissions."
        ) from None
    listing.media = in_training_order(listing.media)
    return listing


def in_training_order(paths: dict[str, str]) -> dict[str, str]:
    return dict(sorted(paths.items(), key=lambda pair: _training_order(pair[1])))


def _training_order(path: str) -> tuple[str, str]:
    """Sort by stem, so that formats do not matter. A job can resume only while this order stays the same."""
    path = composed(path).replace(os.sep, "/")
    return stem_of(path), path


def _classify(listing: Listing, name: str, entry: os.DirEntry[str], caption_suffixes: Collection[str]) -> None:
    lower = entry.name.lower()
    suffix = lower[len(stem_of(lower)) :]
    if lower.endswith(_CACHES):
        return
    if suffix == ".toml":
        listing.tomls[name] = entry.path
    elif name in listing.media:  # two spellings of one accented name
        listing.bad[name] = "is the name of two files, which store an accent in different ways: rename one of them"
    elif lower in TABLE_NAMES:
        listing.tables[name] = entry.path
    elif lower.endswith(tuple(caption_suffixes)):
        # Of two spellings of one name, the plain one wins, because lorapod saves new captions under that one.
        if name not in listing.captions or entry.path.endswith(name):
            listing.captions[name] = entry.path
    elif suffix in TABLE_SUFFIXES:
        listing.tables[name] = entry.path
    elif suffix in _UNREAD:
        listing.skipped[name] = _UNREAD[suffix]
    elif "__" in name and is_preview(Path(entry.path)):
        listing.skipped[name] = "the file is a preview from an earlier job"
    else:
        listing.media[name] = entry.path
        if suffix not in _MEDIA:
            listing.unknown.add(name)
