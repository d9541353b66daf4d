"""Writing files whose names a caller chose."""

import contextlib
import errno
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lorapod.core.limits import Budget
from lorapod.core.validation import shown
from lorapod.data.walk import is_litter

_DEEPEST = 50


def parts_of(name: str) -> list[str]:
    """A name's folders and file, with either separator. An absolute name counts from the top, as in unzip."""
    name = re.sub(r"^[A-Za-z]:/", "", unicodedata.normalize("NFC", name).replace("\\", "/"))
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise SourceError(f"has an entry that leads out of its folder ({shown(name)}): pack the folder itself")
    if "\0" in name or len(parts) > _DEEPEST:
        raise SourceError(f"has an entry whose name cannot be used ({shown(name)}): rename it")
    return parts


class Folder:
    """Holds only regular files and folders, so nothing written to it can land elsewhere."""

    def __init__(self, root: Path, budget: Budget) -> None:
        self.root, self.budget = root, budget
        root.mkdir(parents=True, exist_ok=True)

    def place(self, name: str) -> Path | None:
        """Where a file goes, with its folders made; None for system litter."""
        parts = parts_of(name)
        if not parts or any(map(is_litter, parts)):
            return None
        path = self.root.joinpath(*parts)
        with _usable(name):
            self.budget.spend(files=sum(not parent.exists() for parent in path.parents[: len(parts) - 1]))
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, content: IO[bytes]) -> None:
        """Counts the bytes that really come, whatever a header said."""
        self.budget.spend(files=1)
        if path := self.place(name):
            with _usable(name), path.open("wb") as file:
                while chunk := content.read(2**20):
                    self.budget.spend(size=len(chunk))
                    file.write(chunk)


@contextlib.contextmanager
def _usable(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR):
            raise
        raise SourceError(
            f"has an entry whose name cannot be used ({shown(name)}: {error.strerror}): rename it"
        ) from None


class SourceError(Exception):
    """Its text finishes the sentence "dataset_path <source> ...", with the cause and the fix."""
