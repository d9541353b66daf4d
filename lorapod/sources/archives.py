"""Safe unpacking of a zip or tar, which is recognised by its content and not by its name.

An archive may come from anyone, so the memory and disk that it takes are bounded, whatever its headers claim.
"""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from lorapod.core.errors import is_disk_full
from lorapod.core.file_names import path_below
from lorapod.core.limits import DatasetBudget
from lorapod.core.validation import format_value
from lorapod.sources.folder import CHUNK_BYTES, BudgetedFolder, SourceError, split_name
from lorapod.sources.zip_names import name_encoding

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08", b"PK00")
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED_FORMATS = {b"Rar!": "RAR", b"7z\xbc\xaf": "7z", b"\x28\xb5\x2f\xfd": "Zstandard"}
# What the standard library raises for a damaged archive.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    ValueError,
    IndexError,
    OverflowError,
    NotImplementedError,
    RecursionError,
)

_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UNICODE_PATH_FIELD = 0x7075
_ZIP_METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_ZIP_DIRECTORY_ENTRY = b"PK\x01\x02"
_ZIP_DIRECTORY_BYTES_PER_FILE = 1024
_ZIP_END_BYTES = 64 * 1024  # zipfile searches this much for the end record


class _ArchiveLink(NamedTuple):
    name: str
    target: str  # relative to the top of the archive


def is_archive(path: Path) -> bool:
    head = _head_of(path)
    return head.startswith((*_ZIP_SIGNATURES, *_DECOMPRESSORS, *_UNSUPPORTED_FORMATS)) or _is_plain_tar(head)


def unpack(path: Path, folder: BudgetedFolder) -> None:
    signature = _head_of(path)[:4]
    if signature in _UNSUPPORTED_FORMATS:
        raise SourceError(
            f"is a {_UNSUPPORTED_FORMATS[signature]} archive, which is not supported. Use a zip or tar instead"
        )
    try:
        links = _unpack_zip(path, folder) if signature in _ZIP_SIGNATURES else _unpack_tar(path, folder)
    except _DAMAGE_ERRORS as error:
        if is_disk_full(error):
            raise
        cause = str(error).partition("\n")[0][:100].rstrip(":")
        raise SourceError(f"is a damaged or incomplete archive ({cause}). Pack and upload the dataset again") from None
    for link in links:
        _copy_link_target(link, folder)


def _head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(tarfile.BLOCKSIZE)


def _is_plain_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _symlink(name: str, target: str) -> _ArchiveLink:
    """Return the link for a symbolic link, whose target is relative to its own folder."""
    folders = split_name(name)[:-1]
    return _ArchiveLink(name, posixpath.normpath(posixpath.join(*folders, target)))


def _copy_link_target(link: _ArchiveLink, folder: BudgetedFolder) -> None:
    """Write a copy in place of a link. The target must be a file in the same archive."""
    path = folder.prepare_path(link.name)
    if path is None:
        return
    leads_outside = link.target.startswith(("/", "../")) or link.target == ".."
    target = None if leads_outside else path_below(folder.root, "/".join(split_name(link.target)))
    if target is None or not os.path.isfile(target):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise SourceError(
            f"has a link, {format_value(link.name)}, to something that is not a file in the archive. "
            "Replace the link with the file itself"
        )
    if target != path:
        with target.open("rb") as content:
            folder.write(link.name, content)


class _BoundedZipDirectory(io.FileIO):
    """A zip file from which zipfile can load the directory only if that fits the budget.

    zipfile reads the whole directory at once and keeps every entry in it, whatever count the archive claims.
    """

    def __init__(self, path: Path, budget: DatasetBudget) -> None:
        super().__init__(path)
        self._budget = budget

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:  # the search for the end record
            return super().read()
        self._budget.check(files=(size - _ZIP_END_BYTES) // _ZIP_DIRECTORY_BYTES_PER_FILE)
        data = super().read(size)
        self._budget.check(files=data.count(_ZIP_DIRECTORY_ENTRY))
        return data


def _unpack_zip(path: Path, folder: BudgetedFolder) -> list[_ArchiveLink]:
    """Write a zip's files, and return its links."""
    if not zipfile.is_zipfile(path):
        raise zipfile.BadZipFile("its end is missing")
    with _BoundedZipDirectory(path, folder.budget) as file, zipfile.ZipFile(file) as archive:
        folder.budget.check(size=sum(entry.file_size for entry in archive.infolist()))
        encoding = name_encoding(archive)
    links = []
    with zipfile.ZipFile(path, metadata_encoding=encoding) as archive:
        for entry in archive.infolist():
            name = _zip_name(entry)
            if name.endswith(("/", "\\")):
                continue
            _check_zip_entry(entry, name, folder)
            with archive.open(entry) as content:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    links.append(_symlink(name, content.read(4096).decode(errors="replace")))
                else:
                    folder.write(name, content)
    return links


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Return an entry's name. WinRAR and Info-ZIP put the real one in an extra field, which Python 3.11 ignores."""
    extra = entry.extra
    while len(extra) >= 4:
        field, length = struct.unpack_from("<2H", extra)
        if field == _ZIP_UNICODE_PATH_FIELD:
            return extra[9 : 4 + length].decode()  # after a version and a checksum
        extra = extra[4 + length :]
    return entry.orig_filename


def _check_zip_entry(entry: zipfile.ZipInfo, name: str, folder: BudgetedFolder) -> None:
    if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise SourceError("is a zip with a password. Make the zip again without a password")
    # For other methods, zipfile has no decoder or one whose memory it cannot bound.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = _ZIP_METHOD_NAMES.get(entry.compress_type, "an unknown method")
        raise SourceError(
            f"is a zip compressed with {method}, which is not supported. Use a standard (Deflate) zip or a tar"
        )
    # A tar may repeat a name, as its later entry is an update. In a zip, one of the two files would be lost.
    path = folder.prepare_path(name)
    if path and os.path.lexists(path):
        raise SourceError(f"has two files named {format_value(name)}. Rename one of them")


class _BoundedTarStream:
    """A tar's decompressed bytes, of which tarfile can read at most one chunk at a time.

    tarfile reads a long name or a pax header into memory, at whatever size the archive claims.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if size < 0:
            raise ValueError("an entry has a negative size")
        if size > CHUNK_BYTES:
            raise ValueError("a header is too large")
        self.last_read = self._file.read(size)
        return self.last_read


def _open_decompressed(path: Path) -> IO[bytes]:
    head = _head_of(path)
    for signature, open_compressed in _DECOMPRESSORS.items():
        if head.startswith(signature) and not _is_plain_tar(head):
            return open_compressed(path)
    return path.open("rb")


def _unpack_tar(path: Path, folder: BudgetedFolder) -> list[_ArchiveLink]:
    """Write a tar's files, and return its links."""
    links = []
    with _open_decompressed(path) as file:
        stream: Any = _BoundedTarStream(file)
        with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
            for entry in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every entry
                _unpack_tar_entry(archive, entry, folder)
                if entry.issym():
                    links.append(_symlink(entry.name, entry.linkname))
                elif entry.islnk():
                    links.append(_ArchiveLink(entry.name, posixpath.normpath(entry.linkname)))
        # A tar ends with a block of zeros, but tarfile also stops without an error at a bad header.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise ValueError("a header is damaged or missing")
        while padding := file.read(CHUNK_BYTES):  # a compressed stream's checksum is at its very end
            folder.budget.spend(size=len(padding))
    return links


def _unpack_tar_entry(archive: tarfile.TarFile, entry: tarfile.TarInfo, folder: BudgetedFolder) -> None:
    if entry.size < 0 or archive.offset < entry.offset_data:  # tarfile would seek backwards and loop for ever
        raise ValueError("an entry has a negative size")
    folder.budget.check(size=entry.size)
    if entry.isfile() and folder.prepare_path(entry.name):
        content = archive.extractfile(entry)
        assert content is not None
        folder.write(entry.name, content)
    else:
        folder.budget.spend(files=1, size=entry.size)  # an entry that is skipped must still be decompressed
