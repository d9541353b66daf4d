"""Matching files to each other by whole stem."""

import collections
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from lorapod.data.walk import folded, is_litter, stem_of

TARGET = re.compile(r"targets?|after")
_CONTROL = re.compile(r"(?:controls?|before)[ _-]?(\d?)")
_MAX_DEPTH = 4


class NameIndex:
    """Names that are found by a key, as it is spelt or else in another letter case. It tracks those never found."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """Each entry is a key to be found by, and its name."""
        self._exact: dict[str, list[str]] = collections.defaultdict(list)
        self._folded: dict[str, list[str]] = collections.defaultdict(list)
        self.unused: dict[str, None] = {}
        for key, name in entries:
            self._exact[key].append(name)
            self._folded[folded(key)].append(name)
            self.unused[name] = None

    def peek(self, *keys: str) -> list[str]:
        """Return the names under the first key that has any, without marking them as used."""
        for key in keys:
            names = self._exact.get(key) or self._folded.get(folded(key))
            if names:
                return names
        return []

    def find(self, *keys: str) -> list[str]:
        """Return the names under the first key that has any, and mark them as used."""
        names = self.peek(*keys)
        for name in names:
            self.unused.pop(name, None)
        return names


class Partners:
    """The controls or masks in one folder.

    Each has its picture's stem. It is in the same subfolder, or anywhere if only one picture has that stem.
    """

    def __init__(self, names: Iterable[str], pictures: Iterable[str]) -> None:
        self._index = NameIndex((key, name) for name in names for key in (stem_of(name), f"/{_bare_stem(name)}"))
        stems = {stem_of(picture) for picture in pictures}
        counts = collections.Counter(folded(posixpath.basename(stem)) for stem in stems)
        self._ambiguous_stems = {stem for stem, count in counts.items() if count > 1}

    def of(self, picture: str) -> list[str]:
        """Return the files that match a picture. More than one is an error for the caller to report."""
        keys = [picture, stem_of(picture)]  # the first makes `a.jpg.png` match `a.jpg` alone
        bare = _bare_stem(picture)
        if folded(bare) not in self._ambiguous_stems:
            keys.append(f"/{bare}")
        return self._index.find(*keys)

    @property
    def orphans(self) -> list[str]:
        return sorted(self._index.unused)


def _bare_stem(name: str) -> str:
    return stem_of(posixpath.basename(name))


def control_folder_in(name: str) -> str | None:
    """Return the first folder in a relative file name that is named as a folder of controls is."""
    return next((folder for folder in name.split("/")[:-1] if _CONTROL.fullmatch(folder.lower())), None)


def is_half_of_pairs(root: Path) -> bool:
    """Return whether a folder is the `after/` or `target/` of pairs whose controls lie beside it."""
    is_target = TARGET.fullmatch(root.name.lower())
    return bool(is_target and os.access(root.parent, os.R_OK) and pair_folders(root.parent))


def pair_folders(root: Path) -> tuple[Path, list[Path]] | None:
    """Find `target/` or `after/` and the control folders beside it, at the top or below folders that wrap them."""
    for _ in range(_MAX_DEPTH):
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not is_litter(path.name))
        targets = [path for path in folders if TARGET.fullmatch(path.name.lower())]
        matches = [(_CONTROL.fullmatch(path.name.lower()), path) for path in folders]
        controls = sorted((match[1], path) for match, path in matches if match)  # by their number
        if targets and controls:
            return targets[0], [path for _, path in controls]
        if len(folders) != 1 or folders[0].is_symlink():
            return None
        root = folders[0]
    return None
