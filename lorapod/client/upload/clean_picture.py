"""Copies of pictures that have the same pixels, and nothing that tells where, when or by whom they were taken.

Only the parts of a file that are known to describe its pixels are kept, so a new kind of metadata is dropped too.
"""

import io
from pathlib import Path

from PIL import Image

from lorapod.data.media import images, segments

_WEBP_CHUNKS = frozenset({b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L"})
_WEBP_METADATA_FLAGS = 0b1100  # in VP8X: the file has EXIF, and has XMP


def clean_picture(path: Path) -> bytes:
    """Return a picture without its metadata, and with exactly the pixels that training would read from it."""
    stripped = strip_metadata(path)
    if stripped:
        return stripped
    with images.decoding(path):
        return encode_picture(images.read_with_alpha(path), lossless=True)


def strip_metadata(path: Path) -> bytes | None:
    """Cut the metadata out of a JPEG, PNG or WebP file without decoding it. A file that has none keeps its bytes.

    Return None for any other file, and for a picture that needs its metadata to look right.
    """
    if images.needs_exif(path):
        return None
    data = path.read_bytes()
    if data.startswith(segments.JPEG_START):
        return _strip_jpeg(data)
    if data.startswith(segments.PNG_SIGNATURE):
        return segments.bare_png(io.BytesIO(data))
    if data[8:12] == b"WEBP":
        return _strip_webp(data)
    return None


def encode_picture(image: Image.Image, *, lossless: bool) -> bytes:
    """Encode decoded pixels as a PNG or a JPEG with no metadata."""
    image.info = {}  # The pixels are already upright and in sRGB, so the colour profile must go too.
    encoded = io.BytesIO()
    if lossless:
        image.save(encoded, "png", compress_level=3)
    else:
        image.save(encoded, "jpeg", quality=95, subsampling=0)
    return encoded.getvalue()


def _strip_jpeg(data: bytes) -> bytes | None:
    parts = list(segments.jpeg_segments(data))
    if not parts or parts[-1].marker != segments.END_OF_IMAGE:  # Then its last scan cannot be told from what follows.
        return None
    return segments.bare_jpeg(parts)


def _strip_webp(data: bytes) -> bytes | None:
    chunks = webp_chunks(data)
    if b"ANIM" in chunks:  # Each frame of an animation can have chunks of its own.
        return None
    body = b"WEBP"
    for chunk_type, content in chunks.items():
        if chunk_type == b"VP8X":
            content = bytes([content[0] & ~_WEBP_METADATA_FLAGS]) + content[1:]
        if chunk_type in _WEBP_CHUNKS:
            body += chunk_type + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)
    return b"RIFF" + len(body).to_bytes(4, "little") + body


def webp_chunks(data: bytes) -> dict[bytes, bytes]:
    """Return the content of a WebP file's first chunk of each type, in the file's order.

    The chunks follow a 12-byte header. Each has a type, a length and its content, which is padded to an even length.
    """
    chunks: dict[bytes, bytes] = {}
    end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    position = 12
    while position < end:
        length = int.from_bytes(data[position + 4 : position + 8], "little")
        chunks.setdefault(data[position : position + 4], data[position + 8 : position + 8 + length])
        position += 8 + length + length % 2
    return chunks
