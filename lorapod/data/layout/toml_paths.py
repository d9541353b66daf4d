"""Finding the files that a dataset's .toml names. Its paths were often written on another machine."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lorapod.core.allowed_paths import OUTSIDE_ALLOWED_ROOTS, is_allowed
from lorapod.core.file_names import path_below
from lorapod.core.validation import format_value
from lorapod.data.layout.subset import DatasetSource
from lorapod.data.walk import plain_name

_MAX_DEPTH = 50


class TomlPaths:
    """The paths of one .toml. If it is `confined`, as one that lies in a dataset is, they cannot leave `root`."""

    def __init__(self, source: DatasetSource, toml: Path, root: Path, *, confined: bool) -> None:
        self.root = root
        self.toml = toml
        self._confined = confined
        self._real_root = Path(os.path.realpath(root))
        self._allowed_roots = source.settings.allowed_roots
        self._private_folders = [folder.resolve() for folder in source.private_folders]

    def find(self, text: str, exists: Callable[[Path], bool], near: Sequence[Path] = ()) -> Path | None:
        """Return what a path names: as it is written, or else by its longest end that exists here.

        `near` has more folders that the path may be relative to.
        """
        return next((path for path in self._candidates(text, near) if exists(path) and self.may_read(path)), None)

    def may_read(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        if self._confined:
            return real.is_relative_to(self._real_root)
        is_private = any(real.is_relative_to(each) or each.is_relative_to(real) for each in self._private_folders)
        return is_allowed(real, self._allowed_roots) and not is_private

    def not_found(self, key: str, text: str) -> str:
        """Describe a path that was not found. This never reveals whether a forbidden one exists."""
        if self._confined:
            where = "is not in the dataset"
        elif self._allowed_roots:
            where = f"does not exist, or {OUTSIDE_ALLOWED_ROOTS}"
        else:
            where = "does not exist"
        return f"{key} {format_value(text)} {where}. Write its path relative to {plain_name(self.toml.name)}."

    def root_for(self, folders: Sequence[Path]) -> Path:
        """Return the folder that the names of the files in these folders are relative to."""
        if all(folder.is_relative_to(self.root) for folder in folders):
            return self.root
        return Path(os.path.commonpath(folders)).parent

    def _candidates(self, text: str, near: Sequence[Path]) -> Iterator[Path]:
        written = text.strip().replace("\\", "/")
        if not written or "\0" in written:
            return
        bases = list(dict.fromkeys([*near, self.toml.parent, self.root]))
        working_folders = [] if self._confined else [Path.cwd()]  # Both trainers read paths from there.
        if not (self._confined and written.startswith("//")):  # Windows would connect to such a host.
            for base in [*bases, *working_folders]:
                yield Path(os.path.normpath(base / written))
        parts = [part for part in posixpath.normpath(written).split("/") if part not in ("", ".", "..")][-_MAX_DEPTH:]
        for start in range(len(parts)):
            for base in bases:
                yield path_below(base, "/".join(parts[start:]))


def name_in(root: Path, path: Path) -> str:
    """Return the name of a file below `root`. One that lies elsewhere is named with its own folder."""
    relative = path.relative_to(root if path.is_relative_to(root) else path.parent.parent)
    return plain_name(relative.as_posix())
