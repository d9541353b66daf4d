"""A store in a folder, as on a network volume."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lorapod.core.errors import is_disk_full
from lorapod.core.files import remove_partials, replacing
from lorapod.stores.base import FULL, Files, StoreError

_FOR_GOOD = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG)


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def prepare(self) -> list[str]:
        with _store_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
        return []

    def keys(self, folder: str, deep: bool = False) -> list[str]:
        if deep:
            with _store_errors():
                return [str(p.relative_to(self._folder)) for p in (self._folder / folder).rglob("*") if p.is_file()]
        with _store_errors(), contextlib.suppress(FileNotFoundError), os.scandir(self._folder / folder) as entries:
            return [f"{folder}/{entry.name}".lstrip("/") for entry in entries if entry.is_file()]
        return []

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for key in keys:
            with _store_errors(), contextlib.suppress(FileNotFoundError):
                found[key] = (self._folder / key).read_bytes()
        return found

    def get(self, files: Mapping[str, Path]) -> list[str]:
        found = []
        for key, path in files.items():
            with _store_errors(writing=False):
                if (self._folder / key).is_file():
                    _copy(self._folder / key, path)
                    found.append(key)
        return found

    def put(self, files: Files, outdated: Sequence[str]) -> None:
        with _store_errors():
            for key, content in files.items():
                _copy(content, self._folder / key)
            for key in outdated:
                (self._folder / key).unlink(missing_ok=True)
        for folder in {(self._folder / key).parent for key in outdated} - {self._folder}:
            with contextlib.suppress(OSError):  # only if nothing else is left
                folder.rmdir()
                self._folder.rmdir()

    def links(self, keys: Sequence[str]) -> dict[str, str]:
        return {}

    def tidy(self) -> None:
        with _store_errors():
            remove_partials(self._folder)


def _copy(content: Path | bytes, path: Path) -> None:
    if isinstance(content, Path) and content.resolve() == path.resolve():  # the output folder is the store
        return
    with replacing(path, durable=True) as partial:
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            partial.write_bytes(content)


@contextlib.contextmanager
def _store_errors(*, writing: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error) and not writing:
            raise
        fix = "check the folder and its permissions" if error.errno in _FOR_GOOD else None
        raise StoreError(error.strerror or str(error), FULL if is_disk_full(error) else fix) from None
