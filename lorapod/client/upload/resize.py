"""The downscaling of images to the largest size that training will use, which makes the upload smaller."""

import io
import math
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from lorapod.data import images
from lorapod.models.sizes import Size

TrainingSizes = Callable[[Size], list[Size]]  # maps an image's size to the sizes at which training uses it
_MAX_WIDTH_RATIO = 0.9  # An image that would keep more of its width is not worth encoding again.


def smallest_size(size: Size, training_sizes: TrainingSizes) -> Size:
    """Return the smallest size that covers all of an image's training sizes and leads to exactly the same ones."""
    width, height = size
    needed_sizes = training_sizes(size)
    scale = max(max(needed_width / width, needed_height / height) for needed_width, needed_height in needed_sizes)
    # Rounding can move an image into another bucket, so widths are tried upwards until the buckets are the same.
    for new_width in range(math.ceil(scale * width), math.floor(_MAX_WIDTH_RATIO * width)):
        exact_height = new_width * height / width
        for new_height in (round(exact_height), math.ceil(exact_height)):
            if new_height >= scale * height and training_sizes((new_width, new_height)) == needed_sizes:
                return new_width, new_height
    return size


def shrink_image(path: Path, size: Size, training_sizes: TrainingSizes, *, lossless: bool = False) -> bytes | Path:
    """Return the bytes of a downscaled image, or the original's path if downscaling would not make the file smaller.

    An image in a lossless format stays lossless. With `lossless`, any image is encoded that way.
    """
    new_size = smallest_size(size, training_sizes)
    if new_size == size:
        return path
    decode_side = 2 * max(new_size)
    image = images.read_with_alpha(path, enough=(decode_side, decode_side))
    image = image.resize(new_size, Image.Resampling.LANCZOS)
    image.info = {}  # The pixels are already upright and in sRGB, so the EXIF data and the colour profile must go.

    encoded = io.BytesIO()
    if lossless or image.mode == "RGBA" or not images.is_lossy(path) or _is_lossless_webp(path):
        image.save(encoded, "png", compress_level=3)
    else:
        image.save(encoded, "jpeg", quality=95, subsampling=0)
    if encoded.tell() >= path.stat().st_size:
        return path
    return encoded.getvalue()


def _is_lossless_webp(path: Path) -> bool:
    """Tell whether a file is a lossless WebP, which Pillow does not report.

    After its 12-byte header, a WebP file is a series of chunks. Each has a 4-byte type and a 4-byte length. The
    image's chunk has the type "VP8L" if it is lossless, and "VP8 " if it is lossy.
    """
    with path.open("rb") as file:
        if file.read(12)[8:] != b"WEBP":
            return False
        while chunk_header := file.read(8):
            chunk_type = chunk_header[:4]
            if chunk_type in (b"VP8 ", b"VP8L"):
                return chunk_type == b"VP8L"
            length = int.from_bytes(chunk_header[4:], "little")
            file.seek(length + length % 2, io.SEEK_CUR)  # A chunk is padded to an even length.
    return False
