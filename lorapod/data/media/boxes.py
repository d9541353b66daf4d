"""The crops and colour tags of HEIF, AVIF, MP4 and Matroska files, which Pillow and PyAV read but do not pass on."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lorapod.models.sizes import Size

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom
_Span = tuple[int, int]  # where some content starts and ends in its file

# The bytes that come before the first box inside these boxes.
_HEADER_BYTES = {b"meta": 4, b"stsd": 8}
_VIDEO_ENTRY_BYTES = 78
_SEGMENT, _TRACKS, _TRACK, _VIDEO = 0x18538067, 0x1654AE6B, 0xAE, 0xE0
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right and bottom


class PrimaryItem(NamedTuple):
    """The picture that a HEIF or AVIF file shows. The file may also hold thumbnails, tiles and a gain map."""

    id: int
    properties: list[tuple[bytes, bytes]]  # each one's type and content


def primary_item(path: Path) -> PrimaryItem:
    with path.open("rb") as file:
        whole = _whole(file)
        primary = next(_find(file, whole, b"meta", b"pitm"), None)
        container = next(_find(file, whole, b"meta", b"iprp", b"ipco"), None)
        if not (primary and container):  # an animation may have only a track
            return PrimaryItem(0, [])
        item = int.from_bytes(_read(file, primary)[4:])
        properties = [(kind, _read(file, span)) for kind, span in _boxes(file, container)]
        tables = [_read(file, span) for span in _find(file, whole, b"meta", b"iprp", b"ipma")]
    numbers = {number for table in tables for number in _property_numbers(table, item)}
    return PrimaryItem(item, [entry for number, entry in enumerate(properties, 1) if number in numbers])


def picture_crop(path: Path, size: Size) -> Rectangle | None:
    """Return the part of a HEIF or AVIF picture that is shown."""
    aperture = dict(primary_item(path).properties).get(b"clap")
    return _clean_aperture(aperture, size) if aperture else None


def mp4_crop(path: Path, track_index: int, size: Size) -> Rectangle | None:
    """Return the part of an MP4 or MOV track's frames that is shown."""
    with path.open("rb") as file:
        for track in list(_find(file, _whole(file), b"moov", b"trak"))[track_index : track_index + 1]:
            for descriptions in _find(file, track, b"mdia", b"minf", b"stbl", b"stsd"):
                for _, (start, end) in _boxes(file, descriptions):
                    for aperture in _find(file, (start + _VIDEO_ENTRY_BYTES, end), b"clap"):
                        return _clean_aperture(_read(file, aperture), size)
    return None


def matroska_crop(path: Path, video_index: int, size: Size) -> Rectangle | None:
    """Return the part of a Matroska or WebM track's frames that is shown. The index counts only video tracks."""
    with path.open("rb") as file:
        segment = next(_elements(file, _whole(file), _SEGMENT), (0, 0))
        tracks = next(_elements(file, segment, _TRACKS), (0, 0))
        videos = [video for track in _elements(file, tracks, _TRACK) for video in _elements(file, track, _VIDEO)]
        if video_index >= len(videos):
            return None
        margins = (next(_elements(file, videos[video_index], side), (0, 0)) for side in _PIXEL_CROPS)
        left, top, right, bottom = (int.from_bytes(_read(file, margin)) for margin in margins)
    return _if_inside((left, top, size[0] - right, size[1] - bottom), size)


def _clean_aperture(content: bytes, size: Size) -> Rectangle | None:
    """Read a clap box, which has four fractions: a width, a height, and their centre's offsets from the middle."""
    if len(content) < 32:
        return None
    numbers = struct.unpack_from(">8i", content)
    if 0 in numbers[1::2]:
        return None
    width, height, right, down = (above / below for above, below in zip(numbers[::2], numbers[1::2], strict=True))
    left = int((size[0] - width) / 2 + right)
    top = int((size[1] - height) / 2 + down)
    return _if_inside((left, top, left + round(width), top + round(height)), size)


def _if_inside(crop: Rectangle, size: Size) -> Rectangle | None:
    """Viewers ignore a crop that is empty, or that reaches outside the picture."""
    left, top, right, bottom = crop
    return crop if 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1] else None


def _property_numbers(table: bytes, item: int) -> list[int]:
    """Find an item's properties in an ipma box. The top bit of each number only says whether it is essential."""
    id_bytes = 4 if table[0] else 2
    number_bytes = 2 if table[3] & 1 else 1
    entries = io.BytesIO(table[8:])
    while entry := entries.read(id_bytes + 1):
        numbers = [int.from_bytes(entries.read(number_bytes)) for _ in range(entry[-1])]
        if int.from_bytes(entry[:-1]) == item:
            return [number % 2 ** (8 * number_bytes - 1) for number in numbers]
    return []


def _whole(file: BinaryIO) -> _Span:
    return 0, file.seek(0, io.SEEK_END)


def _read(file: BinaryIO, span: _Span) -> bytes:
    file.seek(span[0])
    return file.read(max(0, span[1] - span[0]))


def _boxes(file: BinaryIO, span: _Span) -> Iterator[tuple[bytes, _Span]]:
    """Yield the type and the content of each box of an ISO media file that lies directly in `span`."""
    position, end = span
    while position + 8 <= end:
        header = _read(file, (position, position + 16))
        length = int.from_bytes(header[:4]) or end - position
        kind = header[4:8]
        start = position + 8 + _HEADER_BYTES.get(kind, 0)
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(header[8:])
            start += 8
        if length < 8:
            return
        position += length
        yield kind, (start, min(position, end))


def _find(file: BinaryIO, span: _Span, kind: bytes, *inner_kinds: bytes) -> Iterator[_Span]:
    for found, content in _boxes(file, span):
        if found == kind:
            yield from _find(file, content, *inner_kinds) if inner_kinds else [content]


def _elements(file: BinaryIO, span: _Span, wanted: int) -> Iterator[_Span]:
    """Yield the content of each Matroska element with this id that lies directly in `span`."""
    position, end = span
    while position + 2 <= end:
        file.seek(position)
        element, _ = _variable_integer(file)
        length, marker = _variable_integer(file)
        start = file.tell()
        if length < marker:
            return
        position = start + length - marker
        if length == 2 * marker - 1:  # a live recording does not know its length
            position = end
        if element == wanted:
            yield start, min(position, end)


def _variable_integer(file: BinaryIO) -> tuple[int, int]:
    """Read a number whose first set bit marks how many bytes it has. Return it, and the value of that bit."""
    first = file.read(1)
    count = 9 - int.from_bytes(first).bit_length()
    return int.from_bytes(first + file.read(count - 1)), 1 << 7 * count
