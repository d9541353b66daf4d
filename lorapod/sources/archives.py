"""Unpacking a zip or tar, known by its content."""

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
from typing import Any, Self

from lorapod.core.encodings import guess_encoding
from lorapod.core.errors import is_disk_full
from lorapod.core.validation import shown
from lorapod.sources.folder import Folder, SourceError, parts_of

_ZIP = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08", b"PK00")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00")
_OTHER_ARCHIVES = {b"Rar!": "RAR", b"7z\xbc\xaf": "7z", b"\x28\xb5\x2f\xfd": "Zstandard"}
_UTF8_NAMES, _ENCRYPTED = 0x800, 0x1
_UNICODE_PATH_FIELD = 0x7075
_LARGEST_TAR_HEADER = 2**20
_DIRECTORY_BYTES_A_FILE = 1024
_DAMAGE = (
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
)
Links = list[tuple[str, str]]  # a link's name, and its target from the top of the archive


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(512)
    return head.startswith((*_ZIP, *_COMPRESSED, *_OTHER_ARCHIVES)) or head[257:262] == b"ustar"


def unpack(path: Path, folder: Folder) -> None:
    with path.open("rb") as file:
        head = file.read(4)
    if kind := _OTHER_ARCHIVES.get(head):
        raise SourceError(f"is a {kind} archive: pack it as a zip or tar instead")
    try:
        links = _unpack_zip(path, folder) if head in _ZIP else _unpack_tar(path, folder)
    except (*_DAMAGE, NotImplementedError, RecursionError) as error:
        if is_disk_full(error):
            raise
        cause = str(error).partition("\n")[0][:100].rstrip(":")
        raise SourceError(f"is a damaged or incomplete archive ({cause}): pack and upload it again") from None
    for name, target in links:  # a link becomes a copy, and only of a file in this archive
        if not folder.place(name):
            continue
        inside = not target.startswith(("/", "../")) and target != ".."
        original = folder.root.joinpath(*parts_of(target)) if inside else None
        if original is None or not os.path.isfile(original):  # noqa: PTH113 (never raises)
            raise SourceError(f"has a link, {shown(name)}, to something that is not a file in it: pack the file itself")
        if original != folder.place(name):
            with original.open("rb") as content:
                folder.write(name, content)


def _symlink(name: str, target: str) -> tuple[str, str]:
    return name, posixpath.normpath(posixpath.join(*parts_of(name)[:-1], target))


def _unpack_zip(path: Path, folder: Folder) -> Links:
    _check_directory(path, folder)
    links = []
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        folder.budget.check(size=sum(entry.file_size for entry in entries))
        name_of = _zip_names(entries)
        for entry in entries:
            name = name_of(entry)
            if name.endswith(("/", "\\")):
                continue
            if entry.flag_bits & _ENCRYPTED:
                raise SourceError("is a zip with a password: pack it without one")
            # For other methods, zipfile has no decoder or one whose memory it cannot bound.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                method = zipfile.compressor_names.get(entry.compress_type, "an unknown method")  # type: ignore[attr-defined]
                raise SourceError(f"is a zip compressed with {method}: pack it with plain Deflate, or as a tar")
            if (place := folder.place(name)) and os.path.lexists(place):  # in a tar, the later one is an update
                raise SourceError(f"has two files named {shown(name)}: rename one")
            with archive.open(entry) as content:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    links.append(_symlink(name, content.read(4096).decode(errors="replace")))
                else:
                    folder.write(name, content)
    return links


def _check_directory(path: Path, folder: Folder) -> None:
    """Count the entries without keeping them: zipfile loads them all, whatever count the archive claims."""
    internals: Any = zipfile
    with path.open("rb") as file:
        if not (end := internals._EndRecData(file)):
            raise zipfile.BadZipFile("its end is missing")
        size = end[internals._ECD_SIZE]
        folder.budget.check(files=size // (64 * 1024))
        # The directory lies just before the end records, of which zip64 has two more.
        start = end[internals._ECD_LOCATION] - size
        for offset in (start, start - internals.sizeEndCentDir64 - internals.sizeEndCentDir64Locator):
            file.seek(max(0, offset))
            count = 0
            while len(header := file.read(46)) == 46 and header.startswith(b"PK\x01\x02"):
                count += 1
                folder.budget.check(files=max(count, (file.tell() - offset) // _DIRECTORY_BYTES_A_FILE - 64))
                file.seek(sum(struct.unpack_from("<3H", header, 28)), 1)
            if count:
                return
        if size:
            raise zipfile.BadZipFile("its directory is missing")


def _zip_names(entries: list[zipfile.ZipInfo]) -> Callable[[zipfile.ZipInfo], str]:
    """Without the UTF-8 flag, names are in UTF-8 (macOS) or in a Windows machine's own code page."""
    unflagged = [entry.orig_filename.encode("cp437") for entry in entries if not entry.flag_bits & _UTF8_NAMES]
    encoding = guess_encoding(b"\n".join(name for name in unflagged if not name.isascii()), dos=True)

    def name_of(entry: zipfile.ZipInfo) -> str:
        if entry.flag_bits & _UTF8_NAMES:
            return entry.orig_filename
        extra = entry.extra
        while len(extra) >= 4:
            field, length = struct.unpack_from("<2H", extra)
            if field == _UNICODE_PATH_FIELD:
                return extra[9 : 4 + length].decode()
            extra = extra[4 + length :]
        return entry.orig_filename.encode("cp437").decode(encoding)

    return name_of


class _BoundedInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """After the first header, tarfile takes a damaged or missing one for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if archive.offset and type(error).__name__ != "EOFHeaderError":
                raise ValueError(str(error)) from None
            raise

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile reads a long name or pax header into memory, at whatever size it claims."""
        if self.size < 0:
            raise ValueError("an entry has a negative size")
        if self.type in b"LKxgX" and self.size > _LARGEST_TAR_HEADER:
            raise ValueError("a header is too large")
        return super()._proc_member(archive)  # type: ignore[misc]


def _unpack_tar(path: Path, folder: Folder) -> Links:
    links = []
    with tarfile.open(path, tarinfo=_BoundedInfo, encoding="utf-8") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if entry.size < 0 or archive.offset < entry.offset_data:  # tarfile would go back, and round for ever
                raise ValueError("an entry has a negative size")
            raw = entry.name.encode(errors="surrogateescape")
            name = raw.decode(guess_encoding(raw))
            folder.budget.check(size=entry.size)
            if entry.isfile() and folder.place(name) and (content := archive.extractfile(entry)):
                folder.write(name, content)
                continue
            folder.budget.spend(files=1, size=entry.size)  # passing over it still means inflating it
            if entry.issym():
                links.append(_symlink(name, entry.linkname))
            elif entry.islnk():
                links.append((name, posixpath.normpath(entry.linkname)))
        while padding := archive.fileobj.read(2**20):  # a compressed stream's checksum is at its very end
            folder.budget.spend(size=len(padding))
    return links
