"""Opening the flawed JPEG and PNG files that viewers show in full, and that Pillow refuses.

Pillow's own switch for this, LOAD_TRUNCATED_IMAGES, would also accept a picture that lacks some of its pixels.
"""

import io
import zlib
from pathlib import Path

from PIL import Image, JpegImagePlugin, PngImagePlugin

from lorapod.data.media import segments
from lorapod.data.media.pixel_budget import DECODING
from lorapod.data.media.segments import Segment

_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_EXIF_MARKER = 0xE1
_FILLER_BYTES = 16  # The decoder reads up to eight bytes ahead.


def can_repair(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8).startswith((segments.JPEG_START + b"\xff", segments.PNG_SIGNATURE))


def open_without_metadata(path: Path) -> Image.Image:
    """Open a JPEG or PNG file with only its pixels, colours and EXIF. Raise the cause if it still cannot be opened."""
    with path.open("rb") as file:
        if file.read(8) == segments.PNG_SIGNATURE:
            data = segments.bare_png(file, segments.PNG_PICTURE_CHUNKS | {b"eXIf"})
            return PngImagePlugin.PngImageFile(io.BytesIO(data), str(path))
    return _open_jpeg(list(segments.jpeg_segments(path.read_bytes())))


def open_with_end(path: Path) -> Image.Image:
    """Open a file whose pixels failed to load, without its metadata and with the end marker that a JPEG may lack."""
    data = path.read_bytes()
    if not data.startswith(segments.JPEG_START):
        return open_without_metadata(path)
    parts = list(segments.jpeg_segments(data))
    if parts and parts[-1].marker != segments.END_OF_IMAGE:
        _require_all_pixels(parts)
        parts.append(Segment(segments.END_OF_IMAGE))
    return _open_jpeg(parts)


def _open_jpeg(parts: list[Segment]) -> Image.Image:
    if not any(part.scan for part in parts):
        raise OSError("it is cut off or damaged before its first pixel")
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(segments.bare_jpeg(parts)))
    for marker, content, _ in parts:
        if marker == _EXIF_MARKER and content.startswith(b"Exif\0"):
            image.info.setdefault("exif", content)  # only now, since Pillow fails on some tags while it opens a file
    return image


def _require_all_pixels(parts: list[Segment]) -> None:
    """Check a JPEG that has no end marker. It is whole if what comes after its last byte changes no pixel."""
    scans = [part.content for part in parts if part.marker == segments.START_OF_SCAN]
    # With one scan, the decoder needs no marker, and notices by itself if more than the filler is missing.
    end = b"\xff\xd9" if len(scans) > 1 else b""
    data = segments.bare_jpeg(parts).rstrip(b"\xff")
    endings = (filler * _FILLER_BYTES + end for filler in (b"\x00", b"\x55", b"\xdb"))
    if not _has_all_scans(parts, scans) or len({_checksum_of_pixels(data + ending) for ending in endings}) > 1:
        raise OSError("image file is truncated")


def _has_all_scans(parts: list[Segment], scans: list[bytes]) -> bool:
    """Tell whether the scans reach the last bit of all 64 coefficients of each colour component."""
    finished: set[tuple[int, int]] = set()
    for scan in scans:
        first, last, bits = scan[-3:]
        if bits % 16 == 0:
            finished.update((component, index) for component in scan[1:-3:2] for index in range(first, last + 1))
    return any(len(finished) == 64 * part.content[5] for part in parts if part.marker in _FRAME_MARKERS)


def _checksum_of_pixels(jpeg: bytes) -> int:
    with JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg)) as image, DECODING.reserve(image.width * image.height):
        return zlib.crc32(image.tobytes())
