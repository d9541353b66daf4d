"""A store in a folder, such as one on a network volume."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lorapod.core.errors import is_disk_full
from lorapod.core.files import atomic_path, remove_partials
from lorapod.stores.base import Files, StoreError, StoreFullError, split_listing

_PERMANENT = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG)


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def prepare(self) -> list[str]:
        with _store_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
        return []

    def is_public(self) -> bool:
        return False

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        folder, start = split_listing(folder)
        return [key for key in self._list(folder, deep) if key.startswith(start)]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        contents = {}
        for key in keys:
            with _store_errors(), contextlib.suppress(FileNotFoundError):
                contents[key] = (self._folder / key).read_bytes()
        return contents

    def get(self, files: Mapping[str, Path]) -> list[str]:
        existing = []
        for key, path in files.items():
            with _store_errors(is_download=True):
                if (self._folder / key).is_file():
                    _copy(self._folder / key, path)
                    existing.append(key)
        return existing

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        with _store_errors():
            for key, content in files.items():
                _copy(content, self._folder / key)
            for key in outdated:
                (self._folder / key).unlink(missing_ok=True)
        pruned_folders = {(self._folder / key).parent for key in outdated} - {self._folder}
        for folder in pruned_folders:
            with contextlib.suppress(OSError):  # a folder that still holds something stays
                folder.rmdir()
                self._folder.rmdir()

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        return {}

    def tidy(self) -> None:
        with _store_errors():
            remove_partials(self._folder)

    def inventory(self, start: str) -> dict[str, int]:
        sizes = {}
        with _store_errors():
            # On a disk that ignores letter case, the path may lead to the folder of a job with another name.
            if not (self._folder.is_dir() and self._folder.name in os.listdir(self._folder.parent)):  # noqa: PTH208
                return {}
            for parent, _, names in os.walk(self._folder / start.rpartition("/")[0]):  # links are not followed
                for path in (Path(parent, name) for name in names):
                    with contextlib.suppress(FileNotFoundError):
                        sizes[path.relative_to(self._folder).as_posix()] = path.lstat().st_size
        return {key: size for key, size in sizes.items() if key.startswith(start)}

    def erase(self, keys: Sequence[str]) -> list[str]:
        with _store_errors():
            for key in keys:
                (self._folder / key).unlink(missing_ok=True)
        folders = {parent for key in keys for parent in Path(key).parents}
        if keys:
            folders |= {Path("resume"), Path("samples"), Path(".sending")}
        for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
            with contextlib.suppress(OSError):  # a folder that still holds something stays
                (self._folder / folder).rmdir()
        return []

    def _list(self, folder: str, deep: bool) -> list[str]:
        top = self._folder / folder
        with _store_errors():
            if deep:
                return [path.relative_to(self._folder).as_posix() for path in top.rglob("*") if path.is_file()]
            with contextlib.suppress(FileNotFoundError), os.scandir(top) as entries:
                return [f"{folder}/{entry.name}".lstrip("/") for entry in entries if entry.is_file()]
        return []


def _copy(content: Path | bytes, target: Path) -> None:
    if isinstance(content, Path) and content.resolve() == target.resolve():  # the output folder is the store
        return
    with atomic_path(target, durable=True) as partial:
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            partial.write_bytes(content)


@contextlib.contextmanager
def _store_errors(*, is_download: bool = False) -> Iterator[None]:
    """Turn an OSError into a StoreError. A full disk during a download is not the store's, and is raised unchanged."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if is_disk_full(error) and is_download:
            raise
        if is_disk_full(error):
            raise StoreFullError(cause, "Free some space there, or choose another store") from None
        if error.errno in _PERMANENT:
            raise StoreError(cause, "Check the folder and its permissions") from None
        raise StoreError(cause) from None
