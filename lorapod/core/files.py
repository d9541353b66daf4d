"""File operations that stay safe while other processes use the same files."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from lorapod.core.clock import Clock

if sys.platform == "win32":
    import filelock
else:
    import fcntl

_LOCK_POLL_SECONDS = 0.05
_FOLDER_LOCK_FILE = ".lock"  # Windows cannot lock a folder itself
_IN_USE_SECONDS = 5
_T = TypeVar("_T")


@contextlib.contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to `path` when the block ends.

    A reader sees the old file or the complete new one, never a part. With `durable`, the new file also survives a
    power cut. It is written in a hidden folder of its own, which also catches a library's temporary files.
    """
    folder = path.with_name(f".{uuid.uuid4().hex}.partial")
    partial = folder / "file"
    folder.mkdir(parents=True)
    try:
        yield partial
        with contextlib.suppress(PermissionError):  # safetensors makes files that only their owner can read
            partial.chmod(folder.stat().st_mode & 0o666)
        if durable:
            _sync_to_disk(partial, os.O_RDWR)  # Windows syncs only a file that is open for writing
        retry_while_in_use(lambda: partial.replace(path))
        if durable:
            with contextlib.suppress(OSError):  # not every file system can sync a folder
                _sync_to_disk(path.parent, os.O_RDONLY)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def atomic_write(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write `data` so that a reader sees the old file or the complete new one, never a part."""
    with atomic_path(path, durable=durable) as partial:
        partial.write_bytes(data)


def retry_while_in_use(operation: Callable[[], _T]) -> _T:
    """Run an operation on a file that another process may have open for a moment.

    Windows refuses to move or replace a file that is being read, even by a virus scanner, and to read one that is
    being replaced.
    """
    if sys.platform == "win32":
        give_up_at = time.monotonic() + _IN_USE_SECONDS
        while time.monotonic() < give_up_at:
            with contextlib.suppress(PermissionError):
                return operation()
            time.sleep(_LOCK_POLL_SECONDS)
    return operation()


def remove_partials(folder: Path) -> None:
    """Delete the unfinished writes that killed processes have left in a job's folder."""
    for pattern in (".*.partial/", "resume/.*.partial/", "samples/.*.partial/"):
        for path in folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


def _sync_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_writable_folder(folder: Path) -> None:
    """Create a folder, and raise OSError unless a file can be made in it. Permissions alone do not tell."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def is_writable(folder: Path) -> bool:
    """Return whether files can be made in a folder. The folder is created if it does not exist."""
    try:
        make_writable_folder(folder)
    except OSError:
        return False
    return True


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_signatures(folders: Iterable[Path]) -> list[object]:
    """Return the real path, size and modification time of each file in `folders`.

    This replaces hashing a model's gigabytes: different weights are either different files or modified ones.
    """
    files = sorted(path.resolve() for folder in folders for path in folder.iterdir() if path.is_file())
    statuses = [(str(path), path.stat()) for path in files]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in statuses]


def total_size(path: Path) -> int:
    """Return the bytes in a file or folder, without following symlinks. Files deleted meanwhile count as 0."""
    try:
        if path.is_symlink() or not path.is_dir():
            return path.lstat().st_size
        return sum(total_size(child) for child in path.iterdir())
    except FileNotFoundError:
        return 0


def take_lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock an open file until it is closed, and return whether that worked. With `wait`, it always does.

    Only workers share locks, and filelock cannot. So on Windows, where no worker runs, every lock is exclusive.
    """
    if sys.platform == "win32":
        return filelock.lock_descriptor(descriptor, blocking=wait)
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock a folder or a lock file until the block or the process ends.

    Yields whether the lock was acquired, which is always true with `wait`.
    """
    if sys.platform == "win32" and path.is_dir():
        path /= _FOLDER_LOCK_FILE
    if path.is_dir():
        descriptor = os.open(path, os.O_RDONLY)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield take_lock(descriptor, shared=shared, wait=wait)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked_within(path: Path, seconds: float, clock: Clock) -> Iterator[bool]:
    """Lock as `locked` does, but wait for at most `seconds`. Yields whether the lock was acquired."""
    give_up_at = clock.monotonic() + seconds
    while True:
        with locked(path, wait=False) as acquired:
            if acquired or clock.monotonic() >= give_up_at:
                yield acquired
                return
        clock.sleep(_LOCK_POLL_SECONDS)
