"""Recognising pictures that are blurred or nearly blank, from a copy whose short side has a few hundred pixels."""

import enum
from typing import Any

from PIL import Image

DETAIL_SIDE = 256  # the short side that blur needs to show

_GRID = 32  # cells along the short side, in which a blank picture is searched for content
_MOST_FILLED_CELLS = 0.015
_LEAST_CONTRAST = 16  # of 255: fainter things are no content
_MOST_NOISE = 6  # the median difference from a blank picture's colour

_TILES = 12  # along the short side, each of which is searched for a sharp edge
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))  # rows and columns
# A picture is blurred if its sharpest edge is wider than this many pixels, plus this share of its short side.
_SHARP_PIXELS = 0.7
_SHARP_SHARE = 0.0045
_CRISP_PIXELS = 1.04  # at half of DETAIL_SIDE or more, blur leaves no edge as narrow as this


class Flaw(enum.Enum):
    BLURRED = enum.auto()
    BLANK = enum.auto()


def is_nearly_blank(image: Image.Image, thumbnail_hash: bytes) -> bool:
    """Tell whether an RGB picture is of one colour nearly everywhere.

    What counts is how far its content spreads, and not how many pixels it has, so that thin lines are content.
    """
    greens = sorted(thumbnail_hash[1::3])
    if greens[-8] - greens[8] > 2 * _LEAST_CONTRAST:  # This rules out most photos at no cost.
        return False
    import numpy as np

    pixels = np.asarray(image)
    colour = np.median(pixels[::8, ::8], axis=(0, 1)).astype(np.int16)
    noise = np.median(np.abs(pixels[::8, ::8] - colour))
    if noise > _MOST_NOISE:
        return False
    red, green, blue = (np.abs(pixels[:, :, channel] - colour[channel]) for channel in range(3))
    cells = _tile_maxima(np.maximum(np.maximum(red, green), blue), max(1, min(image.size) // _GRID))
    return bool((cells > max(_LEAST_CONTRAST, 7 * noise)).mean() < _MOST_FILLED_CELLS)


def is_blurred(image: Image.Image) -> bool:
    """Tell whether a picture has no sharp edge anywhere, in some direction. A shaken camera blurs only one."""
    return sharpest_edge(image) > _SHARP_PIXELS + _SHARP_SHARE * max(DETAIL_SIDE, min(image.size))


def may_be_blurred(small: Image.Image) -> bool:
    """Tell from a copy that is smaller than DETAIL_SIDE whether a closer look could find blur."""
    return 2 * min(small.size) < DETAIL_SIDE or sharpest_edge(small) > _CRISP_PIXELS


def sharpest_edge(image: Image.Image) -> float:
    """Measure in pixels how wide the sharpest edge is, in the direction where that is widest.

    An edge's width is its contrast over its steepest step. The result is 0 for a picture that is too small or too
    faint to tell, and infinite for one whose tones change without any edge.
    """
    import numpy as np

    side = min(image.size)
    grey = np.asarray(image.convert("L"))
    tones = int(grey.max()) - int(grey.min())
    if side < 64 or tones < 2 * _LEAST_CONTRAST:
        return 0
    reach = max(4, side // 32)
    height, width = grey.shape
    centre = grey[: height - reach, reach : width - reach]

    def changes(down: int, right: int) -> Any:
        shifted = grey[down : height - reach + down, reach + right : width - reach + right]
        return _tile_maxima(np.maximum(centre, shifted) - np.minimum(centre, shifted), side // _TILES)

    widths = []
    for down, right in _DIRECTIONS:
        steps = changes(down, right)
        contrasts = np.maximum(changes(reach * down, reach * right), steps)
        has_edge = steps >= max(_LEAST_CONTRAST / 2, tones / 16)
        if has_edge.any():
            widths.append((contrasts[has_edge] / steps[has_edge]).min())
    return float(max(widths, default=np.inf))


def _tile_maxima(values: Any, side: int) -> Any:
    rows, columns = (length // side for length in values.shape)
    strips = values[: rows * side, : columns * side].reshape(rows, side, -1).max(axis=1)
    return strips.reshape(rows, columns, side).max(axis=2)
