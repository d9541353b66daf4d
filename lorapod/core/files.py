"""File operations that must be safe beside other processes."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path


def atomic_write(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write so that a reader sees the old file or the whole new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """`atomic_write` for what a library writes: yields a path whose file becomes `path` when the block ends.

    It lies in a folder of its own, which also catches the library's temporary files.
    """
    folder = path.with_name(f".{uuid.uuid4().hex}.partial")
    folder.mkdir(parents=True)
    try:
        yield (partial := folder / "file")
        with contextlib.suppress(PermissionError):  # safetensors leaves a file for its owner alone
            partial.chmod(folder.stat().st_mode & 0o666)
        if durable:
            _flush(partial)
        partial.replace(path)
        if durable:
            with contextlib.suppress(OSError):  # not every file system can
                _flush(path.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """What killed writers have left in a job's folder."""
    for pattern in (".*.partial/", "resume/.*.partial/", "samples/.*.partial/"):
        for path in folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_writable_folder(folder: Path) -> None:
    """Raises OSError unless a file can really be made in it, which permissions alone do not tell."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def is_writable(folder: Path) -> bool:
    """It is made if it does not exist."""
    try:
        make_writable_folder(folder)
    except OSError:
        return False
    return True


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_identity(folders: Iterable[Path]) -> list[object]:
    """Stands in for hashing a model's gigabytes: other weights are other files, or files since changed."""
    files = sorted(path.resolve() for folder in folders for path in folder.iterdir() if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def size_of(path: Path) -> int:
    """Bytes in a file or folder, without following links. What another process removes meanwhile has none."""
    try:
        if path.is_symlink() or not path.is_dir():
            return path.lstat().st_size
        return sum(size_of(child) for child in path.iterdir())
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock a folder or a lock file until the block or the process ends; yields whether it is held."""
    if path.is_dir():
        descriptor = os.open(path, os.O_RDONLY)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)
