"""Listing a dataset's files, and the names by which they are matched."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from lorapod.core.file_names import original_name
from lorapod.core.unicode import escape_invalid

# Left by operating systems, archivers and ostris/ai-toolkit. Names that start with a dot are litter too.
_LITTER = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir"}
    | {"icon\r", "_controls", "_latent_cache", "_t_e_cache"}
)
# Not a year, a date, an ordinal or a camera's folder, such as 2024_trip, 12_25, 01_beach or 100_PANA.
_REPEATS = re.compile(r"(?!\d{3}_(?:PANA|FUJI)$)([1-9]\d{0,2})_(?=.*[^\W\d_]).+")


def is_litter(name: str) -> bool:
    if name.endswith(".icloud"):  # stands for a photo that never reached the disk, which its owner must hear of
        return False
    return name.startswith(".") or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def repeats_of(folder_name: str) -> int | None:
    """Read the repeats from a folder's name: kohya's `10_name` trains that folder's files ten times."""
    match = _REPEATS.fullmatch(folder_name)
    return int(match[1]) if match else None


def repeats_in_folders(file_name: str) -> int | None:
    """Read a file's repeats from the innermost of its folders that names any."""
    innermost_first = reversed(file_name.split("/")[:-1])
    return next(filter(None, map(repeats_of, innermost_first)), None)


def caption_in(folder_name: str) -> str:
    """Read the caption from a folder's name: kohya's `10_ohwx woman` stands for "ohwx woman". Others have none."""
    return folder_name.partition("_")[2].strip() if repeats_of(folder_name) else ""


def composed(name: str) -> str:
    """Bring a name to one Unicode form. macOS stores é as e and an accent, and others as one character."""
    return unicodedata.normalize("NFC", name)


def plain_name(name: str) -> str:
    """Return the name by which a file is matched and shown. It is valid Unicode, whatever the name on the disk is."""
    return composed(escape_invalid(original_name(name)))


def folded(name: str) -> str:
    """Remove the differences that people overlook: letter case, Unicode form and no-break spaces."""
    return composed(name).casefold().replace("\xa0", " ").replace("\u202f", " ")  # macOS puts the last before "PM"


def stem_of(name: str) -> str:
    """Return a relative name without its suffix."""
    return os.path.splitext(name)[0]  # noqa: PTH122 (called for every file, and Path is ten times slower)


def walk(root: Path, leave_out: Collection[Path] = ()) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the plain relative name and the entry of everything below `root` that is not litter.

    A folder comes before its content, and is entered only if the caller has not added it to `leave_out` by then.
    """
    waiting = [("", root)]
    seen = {os.path.realpath(root)}
    while waiting:
        prefix, folder = waiting.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                name = prefix + plain_name(entry.name)
                yield name, entry
                if entry.is_dir() and Path(entry.path) not in leave_out:
                    real = os.path.realpath(entry.path)
                    if real not in seen:  # a link may lead back to a folder above it
                        seen.add(real)
                        waiting.append((f"{name}/", Path(entry.path)))
