"""Matching files to each other by whole stem."""

import collections
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from lorapod.data.walk import folded, is_litter, stem_of

TARGET = re.compile(r"targets?|after")
_CONTROL = re.compile(r"(?:controls?|before)[ _-]?(\d?)")


class Index:
    """Finds a name as it is spelt, or else in another letter case, and remembers what was never asked for."""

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
        """The names under the first key that has any."""
        return next(filter(None, (self._exact.get(key) or self._folded.get(folded(key)) for key in keys)), [])

    def find(self, *keys: str) -> list[str]:
        names = self.peek(*keys)
        for name in names:
            self.unused.pop(name, None)
        return names


class Partners:
    """The controls or masks in one folder. One has its picture's stem: in the same subfolder, or anywhere
    if only one picture has that stem."""

    def __init__(self, names: Iterable[str], pictures: Iterable[str]) -> None:
        self._index = Index((key, name) for name in names for key in (stem_of(name), f"/{_bare_stem(name)}"))
        stems = {stem_of(picture) for picture in pictures}
        self._shared = {
            stem for stem, n in collections.Counter(folded(posixpath.basename(s)) for s in stems).items() if n > 1
        }

    def of(self, picture: str) -> list[str]:
        """More than one is a choice that we must not make. `a.jpg.png` is for `a.jpg` alone."""
        bare = _bare_stem(picture)
        return self._index.find(picture, stem_of(picture), *([] if folded(bare) in self._shared else [f"/{bare}"]))

    @property
    def orphans(self) -> list[str]:
        return sorted(self._index.unused)


def _bare_stem(name: str) -> str:
    return stem_of(posixpath.basename(name))


def pair_folders(root: Path) -> tuple[Path, list[Path]] | None:
    """`target/` or `after/`, and the control folders beside it, at the top or below folders that wrap them."""
    for _ in range(4):
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not is_litter(path.name))
        targets = [path for path in folders if TARGET.fullmatch(path.name.lower())]
        controls = sorted((match[1], path) for path in folders if (match := _CONTROL.fullmatch(path.name.lower())))
        if targets and controls:
            return targets[0], [path for _, path in controls]
        if len(folders) != 1 or folders[0].is_symlink():
            return None
        root = folders[0]
    return None
