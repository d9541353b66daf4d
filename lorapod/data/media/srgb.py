"""Converting wide-gamut, linear and HDR pixels to sRGB. Without this they look dull, dark or washed out.

FFmpeg's scaler can do this too. But it takes seconds to build a table for each file, and it clips HDR's highlights.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lorapod.data.media.colour_space import HLG, PQ, SRGB_PRIMARIES, Chromaticities, ColourSpace

_WHITE_NITS = 203  # of diffuse white, by ITU-R BT.2408
_KNEE = 0.75  # brighter light is rolled off, not clipped
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_STEPS = 65535
_BAND_PIXELS = 100_000  # how many are converted at once


def to_srgb(pixels: NDArray[Any], space: ColourSpace) -> Image.Image:
    """Convert 8-bit or 16-bit pixels of shape (height, width, rgb)."""
    light_of = _light_table(space, np.iinfo(pixels.dtype).max)
    matrix = np.linalg.solve(_to_cones(SRGB_PRIMARIES), _to_cones(space.primaries)).T.astype(np.float32)
    result = np.empty(pixels.shape, np.uint8)
    rows = max(1, _BAND_PIXELS // pixels.shape[1])
    for top in range(0, len(pixels), rows):
        light = light_of.take(pixels[top : top + rows]) @ matrix
        if space.hdr_transfer:
            light = np.minimum(light, _KNEE) + (1 - _KNEE) * np.tanh(np.maximum(light - _KNEE, 0) / (1 - _KNEE))
        result[top : top + rows] = _signal_table().take((light.clip(0, 1) * _STEPS + 0.5).astype(np.uint16))
    return Image.fromarray(result)


def _to_cones(primaries: Chromaticities) -> NDArray[np.float64]:
    """Return the matrix from linear RGB to the eye's responses, which are 1 for the space's own white."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.stack([x, y, 1 - x - y])  # (cone, white and rgb)
    relative = cones[:, 1:] / cones[:, :1]
    return np.asarray(relative * np.linalg.solve(relative, np.ones(3)))


@functools.lru_cache(maxsize=16)
def _light_table(space: ColourSpace, highest: int) -> NDArray[np.float32]:
    """Tabulate for each signal value the light on a display, where 1 is diffuse white."""
    signal = np.linspace(0, 1, highest + 1)
    if space.is_limited_range:
        signal = ((255 * signal - 16) / 219).clip(0, 1)
    if space.hdr_transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        light = nits / _WHITE_NITS
    elif space.hdr_transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = 1000 * scene**1.2 / _WHITE_NITS
    elif space.gamma:
        light = signal**space.gamma
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@functools.cache
def _signal_table() -> NDArray[np.uint8]:
    """Tabulate sRGB's value for each step of light."""
    light = np.linspace(0, 1, _STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
