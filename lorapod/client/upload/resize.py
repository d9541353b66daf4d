"""The downscaling of images to the largest size that training will use, which makes the upload smaller."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lorapod.client.upload.clean_picture import clean_picture, encode_picture, strip_metadata, webp_chunks
from lorapod.data.media import images
from lorapod.models.sizes import Size

TrainingSizes = Callable[[Size], list[Size]]  # maps an image's size to the sizes at which training uses it
_MAX_WIDTH_RATIO = 0.9  # An image that would keep more of its width is not worth encoding again.


class ImageCopy(NamedTuple):
    content: bytes
    is_shrunk: bool  # whether it was downscaled to a smaller file, and not only cleaned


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


def shrink_image(path: Path, size: Size, training_sizes: TrainingSizes, *, lossless: bool = False) -> ImageCopy:
    """Return an image without its metadata. It is downscaled, unless that would not make the file smaller.

    An image in a lossless format stays lossless. With `lossless`, any image is encoded that way.
    """
    new_size = smallest_size(size, training_sizes)
    if new_size == size:
        return ImageCopy(clean_picture(path), is_shrunk=False)
    enough = (2 * max(new_size), 2 * max(new_size))
    with images.decoding(path, enough=enough):
        image = images.read_with_alpha(path, enough=enough).resize(new_size, Image.Resampling.LANCZOS)

    lossless = lossless or image.mode == "RGBA" or not images.is_lossy(path) or _is_lossless_webp(path)
    shrunk = encode_picture(image, lossless=lossless)
    if len(shrunk) >= path.stat().st_size:
        return ImageCopy(strip_metadata(path) or shrunk, is_shrunk=False)
    return ImageCopy(shrunk, is_shrunk=True)


def _is_lossless_webp(path: Path) -> bool:
    """Tell whether a file is a lossless WebP, which Pillow does not report."""
    with path.open("rb") as file:
        header = file.read(12)
        return header[8:] == b"WEBP" and b"VP8L" in webp_chunks(header + file.read())
