"""Reading pictures, upright and in RGB."""

import re
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from lorapod.data.buckets import Size

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp"})
ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


def image_size(path: Path) -> Size:
    with Image.open(path) as image:
        width, height = image.size
        # A PNG's EXIF may follow its pixels, so Pillow decodes them all to look for it.
        has_exif = image.format != "PNG" or re.search(
            rb"eXIf|Raw profile type exif|tiff:Orientation", path.read_bytes()
        )
        turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (height, width) if turned else (width, height)


def read_image(path: Path, background: str = "white") -> Image.Image:
    """What a viewer shows: colour hidden under transparency gives way to `background`."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image.convert("RGB")


def read_control(path: Path) -> Image.Image:
    return read_image(path, background="black")


def cover(image: Image.Image, size: Size) -> Image.Image:
    """Resize to cover `size`, and crop the middle."""
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC)


def flipped(image: Image.Image, flip_x: bool, flip_y: bool) -> Image.Image:
    image = ImageOps.mirror(image) if flip_x else image
    return ImageOps.flip(image) if flip_y else image
