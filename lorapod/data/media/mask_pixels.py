"""Telling a mask from a photo by its pixels."""

from pathlib import Path

from PIL import Image

from lorapod.data.media import images

_SAMPLE_SIZE = (64, 64)
_TOLERANCE = 24  # of 255, which allows for JPEG's noise
_LEAST_SHARE = 0.7  # the rest may be a soft edge


def looks_like_mask(path: Path, most_pixels: int) -> bool:
    """Tell whether a picture has no colour, and is mostly black or white. One that cannot be read is no mask."""
    try:
        images.probe_picture(path, most_pixels)
        with images.decoding(path):
            sample = images.read_image(path).convert("RGB").resize(_SAMPLE_SIZE, Image.Resampling.NEAREST).tobytes()
    except (*images.ERRORS, images.TooLargeError):
        return False
    pixels = [sample[start : start + 3] for start in range(0, len(sample), 3)]
    if any(max(pixel) - min(pixel) > _TOLERANCE for pixel in pixels):
        return False
    extremes = sum(max(pixel) <= _TOLERANCE or min(pixel) >= 255 - _TOLERANCE for pixel in pixels)
    return extremes >= _LEAST_SHARE * len(pixels)
