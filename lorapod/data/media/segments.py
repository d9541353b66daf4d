"""The segments of a JPEG file and the chunks of a PNG file, and which of them describe its pixels."""

import io
import re
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import BinaryIO, NamedTuple

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PICTURE_CHUNKS = frozenset(
    {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}  # the pixels
    | {b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"sBIT", b"bKGD", b"pHYs"}  # how to show them
)
_PNG_LENGTHS = {b"sRGB": 1, b"gAMA": 4, b"cHRM": 32, b"cICP": 4, b"pHYs": 9}

JPEG_START = b"\xff\xd8"
START_OF_SCAN = 0xDA
END_OF_IMAGE = 0xD9
# Inside a scan's data, 0xFF is followed by a zero or by a restart marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_CODING_MARKERS = frozenset({*range(0xC0, 0xD0), *range(0xD9, 0xE0)})  # frames, tables, scans and the end
_JFIF = 0xE0  # This segment tells a decoder that the colours are YCbCr.
_JFIF_HEADER_BYTES = 12  # the thumbnail's size and its pixels follow
# Each marker with how its content starts, and the length of its header.
_COLOUR_SEGMENTS = {_JFIF: (b"JFIF\0", _JFIF_HEADER_BYTES), 0xE2: (b"ICC_PROFILE\0", 14), 0xEE: (b"Adobe", 12)}


class Segment(NamedTuple):
    marker: int
    content: bytes = b""
    scan: bytes = b""  # the compressed pixels that follow a START_OF_SCAN


def jpeg_segments(data: bytes) -> Iterator[Segment]:
    """Yield the segments of the first image, as far as they go. Phones put more images and a clip after its end."""
    match = _JPEG_MARKER.search(data, len(JPEG_START))
    while match:
        marker = match[0][1]
        if marker == END_OF_IMAGE:
            yield Segment(marker)
            return
        if marker < min(_CODING_MARKERS) or match[0] == JPEG_START:
            return  # This is no segment, so only a decoder can tell how the file goes on.
        start = match.end()
        end = start + int.from_bytes(data[start : start + 2])
        match = _JPEG_MARKER.search(data, end)
        scan_end = match.start() if match else len(data)
        yield Segment(marker, data[start + 2 : end], data[end:scan_end] if marker == START_OF_SCAN else b"")


def bare_jpeg(segments: Iterable[Segment]) -> bytes:
    """Join the segments that describe the pixels into a file."""
    parts = [JPEG_START]
    for marker, content, scan in segments:
        if marker == END_OF_IMAGE:
            parts.append(bytes([0xFF, marker]))
        elif marker in _CODING_MARKERS or _describes_colour(marker, content):
            kept = content[:_JFIF_HEADER_BYTES] + bytes(2) if marker == _JFIF else content
            parts += [bytes([0xFF, marker]), (len(kept) + 2).to_bytes(2), kept, scan]
    return b"".join(parts)


def _describes_colour(marker: int, content: bytes) -> bool:
    if marker not in _COLOUR_SEGMENTS:
        return False
    start, header_bytes = _COLOUR_SEGMENTS[marker]
    return content.startswith(start) and len(content) >= header_bytes


def png_chunks(file: BinaryIO, wanted: Container[bytes], *, before: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and all bytes of each wanted chunk. A chunk has a length, a type, its content and a checksum.

    A damaged chunk that the picture can do without is left out, as libpng does.
    """
    size = file.seek(0, io.SEEK_END)
    position = len(PNG_SIGNATURE)
    while position + 8 <= size:
        file.seek(position)
        header = file.read(8)
        kind = header[4:]
        length = int.from_bytes(header[:4])
        if kind == before or not kind.isalpha():
            return
        if kind in wanted:
            chunk = header + file.read(min(length + 4, size - position))
            is_needed = kind[:1].isupper()
            if is_needed or (length == _PNG_LENGTHS.get(kind, length) and _has_right_checksum(chunk)):
                yield kind, chunk
        if kind == b"IEND":
            return
        position += 12 + length


def bare_png(file: BinaryIO, wanted: Container[bytes] = PNG_PICTURE_CHUNKS) -> bytes:
    """Join the chunks that describe the pixels into a file."""
    return b"".join([PNG_SIGNATURE, *(chunk for _, chunk in png_chunks(file, wanted))])


def _has_right_checksum(chunk: bytes) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
