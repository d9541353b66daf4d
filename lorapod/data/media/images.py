"""Reading pictures as a viewer shows them: cropped, upright, in 8-bit sRGB, and with nothing under transparency."""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from lorapod.data.media import boxes, flaws, picture_colour, repair
from lorapod.data.media.colour_space import SRGB
from lorapod.data.media.pixel_budget import DECODING
from lorapod.models.sizes import Size

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif", ".tif", ".tiff", ".bmp"}
    | {".gif", ".image"}  # lorapod gives the last to a picture that came without a name
)
# Decoders raise whatever they like on damaged data.
ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError, OverflowError, struct.error)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS_ORIENTATION = 5  # from here on, width and height swap
_SMALL = (64, 64)
_BAND_PIXELS = 4_000_000  # how much of a picture is converted at once
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # by which Pillow multiplies a PNG's 2-bit and 4-bit values
_Result = TypeVar("_Result")


class TooLargeError(Exception):
    """A file is over the pixel limit. The message finishes the sentence "<file> ..."."""


@dataclass(frozen=True)
class PictureProbe:
    """What decoding a picture at reduced size shows."""

    size: Size  # upright, at full size
    small: Image.Image  # RGB or RGBA
    animated: bool
    thumbnail_hash: bytes  # 8x8 RGB, which barely changes when a picture is resized or saved again
    flaw: flaws.Flaw | None


def require_size(size: Size, most_pixels: int) -> None:
    if size[0] * size[1] > most_pixels:
        raise TooLargeError(
            f"has {size[0] * size[1] / 1e6:.0f} megapixels, over the limit of {most_pixels / 1e6:g}: shrink it, or "
            "raise the worker's LORAPOD_MAX_MEGAPIXELS"
        )


def probe_picture(path: Path, most_pixels: int) -> PictureProbe:
    """Check a picture by decoding every byte, as `read_image` will. A JPEG is decoded small, which is faster."""

    def probe(file: Image.Image) -> PictureProbe:
        size = file.size
        require_size(size, most_pixels)
        with _reserve(file, _SMALL):
            return _probe(file, path, size)

    return _decode(path, probe)


def _probe(file: Image.Image, path: Path, stored_size: Size) -> PictureProbe:
    width, height = stored_size
    if file.format in ("JPEG", "MPO"):
        file.draft(None, _SMALL)
    is_reduced = file.size != stored_size
    if is_reduced and _orientation(file) >= _FIRST_SIDEWAYS_ORIENTATION:
        width, height = height, width
    animated = _is_animated(file)
    image = _as_shown(file, path)
    size = (width, height) if is_reduced else image.size
    small = _reduced(image, _SMALL[0])
    thumbnail_hash = thumbnail_hash_of(small)
    return PictureProbe(size, small, animated, thumbnail_hash, _flaw_of(image, path, is_reduced, thumbnail_hash))


def _flaw_of(image: Image.Image, path: Path, is_reduced: bool, thumbnail_hash: bytes) -> flaws.Flaw | None:
    """Judge a decoded picture. A JPEG that was decoded too small to be sure is decoded again."""
    side = flaws.DETAIL_SIDE
    detail = flattened(_reduced(image, side), "white")
    if is_reduced and min(image.size) < side:
        if not (flaws.is_nearly_blank(detail, thumbnail_hash) or flaws.may_be_blurred(detail)):
            return None
        detail = _reduced(read_image(path, enough=(side, side)), side)
    if flaws.is_nearly_blank(detail, thumbnail_hash):
        return flaws.Flaw.BLANK
    return flaws.Flaw.BLURRED if flaws.is_blurred(detail) else None


def _reduced(image: Image.Image, side: int) -> Image.Image:
    """Shrink a picture by the largest whole factor that leaves its short side at least `side`."""
    factor = max(1, min(image.size) // side)
    return _in_bands(image, lambda band: band.reduce(factor), image.mode, factor)


def is_picture(path: str) -> bool:
    try:
        _open(Path(path)).close()
    except ERRORS:
        return False
    return True


def is_animation(path: Path) -> bool:
    try:
        with _open(path) as file:
            return _is_animated(file)
    except ERRORS:
        return False


def _is_animated(file: Image.Image) -> bool:
    return file.format in ("GIF", "WEBP", "PNG", "AVIF") and getattr(file, "is_animated", False)


def animation_frames(path: Path) -> Generator[Image.Image, None, None]:
    """Yield the open file once at each frame, which Pillow draws over the earlier ones as their disposal says."""
    with _open(path) as file:
        first = 1 if file.info.get("default_image") else 0  # An APNG's still for old viewers is not played.
        for index in range(first, getattr(file, "n_frames", 1)):
            file.seek(index)
            yield file


def read_current_frame(file: Any) -> Image.Image:
    return flattened(_as_shown(file, Path(file.filename)), "white").copy()


def needs_exif(path: Path) -> bool:
    """Tell whether a picture would look different without its EXIF and XMP, which can turn it or name its colours."""

    def check(file: Image.Image) -> bool:
        with _reserve(file, None):
            if file.format == "PNG":  # its metadata may follow its pixels
                file.load()
            is_adobe_rgb = not file.info.get("icc_profile") and picture_colour.is_adobe_rgb_by_exif(file)
            return is_adobe_rgb or _orientation(file) != 1

    return _decode(path, check)


def decoding(path: Path, *, enough: Size | None = None) -> contextlib.AbstractContextManager[None]:
    """Wait until there is memory for a picture. Code that runs on several threads reads and shrinks it in the block.

    `enough` is what the reading function will be given.
    """
    with _open(path) as file:
        return _reserve(file, enough)


def _reserve(file: Image.Image, enough: Size | None) -> contextlib.AbstractContextManager[None]:
    # A progressive JPEG is held whole, however small it is decoded.
    if enough and file.format in ("JPEG", "MPO") and not file.info.get("progressive"):
        file.draft(None, enough)
    return DECODING.reserve(file.width * file.height)


def read_image(path: Path, background: str = "white", *, enough: Size | None = None) -> Image.Image:
    return flattened(read_with_alpha(path, enough=enough), background)


def read_with_alpha(path: Path, *, enough: Size | None = None) -> Image.Image:
    """Read a picture as RGB or RGBA. A JPEG that is several times the size of `enough` is decoded smaller."""

    def read(file: Image.Image) -> Image.Image:
        if enough:
            file.draft(None, enough)
        return _as_shown(file, path)

    return _decode(path, read)


def is_lossy(path: Path) -> bool:
    with _open(path) as file:
        return file.format in ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")


def read_control(path: Path) -> Image.Image:
    return read_image(path, background="black")


def read_small_control(path: Path, side: int) -> Image.Image:
    """Read a control image, and shrink it until neither side is longer than `side`."""
    with decoding(path):
        picture = read_control(path)
        picture.thumbnail((side, side))
    return picture


def read_mask(path: Path, *, from_alpha: bool) -> Image.Image:
    return as_mask(read_with_alpha(path), from_alpha=from_alpha)


def as_mask(image: Image.Image, *, from_alpha: bool) -> Image.Image:
    """Return a greyscale mask that is white where the picture is to be learned."""
    if from_alpha:
        return _in_bands(image, lambda band: band.convert("RGBA").getchannel("A"), "L")
    return flattened(image, "black").convert("L")


def cover(image: Image.Image, size: Size) -> Image.Image:
    """Resize to cover `size`, and crop the middle."""
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC)


def flipped(image: Image.Image, flip_x: bool, flip_y: bool) -> Image.Image:
    if flip_x:
        image = ImageOps.mirror(image)
    if flip_y:
        image = ImageOps.flip(image)
    return image


@functools.cache
def _set_up_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    PngImagePlugin.MAX_TEXT_CHUNK = 2**25  # a ComfyUI workflow can pass the default 1 MB
    Image.MAX_IMAGE_PIXELS = None  # the limit is lorapod's own setting, which `probe_picture` applies


def _open(path: Path) -> Image.Image:
    """Open a picture by its content, whatever the suffix says."""
    _set_up_pillow()
    try:
        return Image.open(path, formats=_FORMATS)
    except ERRORS as error:
        if repair.can_repair(path):
            return repair.open_without_metadata(path)
        if isinstance(error, UnidentifiedImageError) and path.suffix.lower() in (".tif", ".tiff"):
            with path.open("rb") as file:
                if file.read(4) in _TIFF_SIGNATURES:
                    raise OSError("it is cut off, or is a kind of TIFF that is not read, such as 32-bit RGB") from None
        raise


def _decode(path: Path, read: Callable[[Image.Image], _Result]) -> _Result:
    """Open a picture and call `read`, which loads it. If that fails, call it again on a repaired copy."""
    with _open(path) as file:
        try:
            return read(file)
        except ERRORS:
            if not repair.can_repair(path):
                raise
    with repair.open_with_end(path) as file:
        return read(file)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except ERRORS:
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def _as_shown(file: Image.Image, path: Path) -> Image.Image:
    """Crop a picture, turn it upright and convert it to sRGB. The result is RGBA if any of it can be transparent."""
    if file.format == "PNG" and file.tell() == 0:
        _scale_transparent_colour(file)
    if file.format == "AVIF":  # Only its own boxes turn it, which Pillow reports as EXIF.
        file.info.pop("xmp", None)
    file.load()
    space = picture_colour.stated_space(file, path)
    image = in_srgb(file, None if space else file.info.get("icc_profile"))
    if space and space != SRGB:
        import numpy as np

        from lorapod.data.media.srgb import to_srgb

        pixels = None if _is_animated(file) else picture_colour.deep_pixels(file, path)
        converted = to_srgb(np.asarray(image)[:, :, :3] if pixels is None else pixels, space)
        if image.mode == "RGBA":
            converted.putalpha(image.getchannel("A"))
        image = converted
    crop = boxes.picture_crop(path, image.size) if file.format == "AVIF" else None  # libheif crops a HEIF itself
    if crop:
        image = image.crop(crop)
    # Not ImageOps.exif_transpose, which writes the other tags again and fails on odd ones.
    orientation = _orientation(file)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _scale_transparent_colour(png: Any) -> None:
    """Bring a PNG's one transparent colour to 8 bits, as Pillow does only with its pixels."""
    colour = png.info.get("transparency")
    stored_mode = png.tile[0][3] if png.tile else None
    if stored_mode == "RGB;16B" and isinstance(colour, tuple):
        png.info["transparency"] = tuple(value >> 8 for value in colour)
    elif stored_mode in _GREY_STEPS and isinstance(colour, int):
        png.info["transparency"] = colour * _GREY_STEPS[stored_mode]


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert a picture of any mode to 8-bit RGB or RGBA, through its ICC profile if it has one."""
    if image.mode == "RGBA" and not _to_srgb(profile, "RGB"):
        return image
    alpha = None
    if image.mode.startswith("I") or image.mode == "F":
        image, alpha = _eight_bit_grey(image)
    elif image.has_transparency_data:
        alpha = as_mask(image, from_alpha=True)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = _in_bands(image, lambda band: band.convert("RGBA").convert(mode), mode)
    elif image.mode not in ("RGB", "L", "CMYK", "LAB"):
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode)
    if transform:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image.putalpha(alpha)
    return image


def _eight_bit_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Scale deep grey to 8 bits, and return its alpha too. convert() would clip 16 bits to white, floats to black."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image))
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # the type is wider than the data
        white = next((top for top in (1, 255, 65535) if values.max() <= top * 1.1), values.max())
    grey = Image.fromarray((values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    hidden = image.info.get("transparency")
    if hidden is None:
        return grey, None
    return grey, Image.fromarray((values != hidden).astype(np.uint8) * 255)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from an ICC profile to sRGB.

    Returns None for sRGB itself. It does so too for a profile that is damaged or for another mode, as viewers
    ignore those.
    """
    if not profile or mode == "LAB":
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        name = ImageCms.getProfileDescription(source).lower()
        if name.startswith("srgb") and "linear" not in name and "g10" not in name:
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def flattened(image: Image.Image, background: str) -> Image.Image:
    if image.mode != "RGBA":
        return image

    def flatten(band: Image.Image) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", band.size, background), band).convert("RGB")

    return _in_bands(image, flatten, "RGB")


def _in_bands(
    image: Image.Image, convert: Callable[[Image.Image], Image.Image], mode: str, factor: int = 1
) -> Image.Image:
    """Convert a picture some rows at a time, so that the copies which Pillow makes on the way stay small.

    `convert` returns a picture in `mode` that is `factor` times smaller. The result is that of one call on the whole.
    """
    if image.width * image.height <= _BAND_PIXELS:
        return convert(image)
    rows = factor * max(1, _BAND_PIXELS // (factor * image.width))
    result = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(convert(band), (0, top // factor))
    return result


def thumbnail_hash_of(small: Image.Image) -> bytes:
    """Shrink a picture to 8x8 RGB, for finding near-duplicates."""
    return flattened(small, "white").resize((8, 8), Image.Resampling.BOX).tobytes()
