"""Converting HDR video, which phones record by default, to sRGB. Without this it looks washed out."""

import functools

import numpy as np
from numpy.typing import NDArray

PQ = 16  # FFmpeg's number for this transfer function of ITU-R BT.2100; the other one is HLG
_WHITE_NITS = 203  # of diffuse white, by ITU-R BT.2408
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)
_KNEE = 0.75  # brighter light is rolled off, not clipped


@functools.cache
def _light(transfer: int) -> NDArray[np.float32]:
    """Tabulate for each 16-bit signal value the light on a display, where 1 is diffuse white."""
    signal = np.linspace(0, 1, 65536)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return (nits / _WHITE_NITS).astype(np.float32)


def to_srgb(pixels: NDArray[np.uint16], transfer: int) -> NDArray[np.uint8]:
    """Convert pixels of shape (height, width, rgb), in BT.2020's primaries."""
    light = np.maximum(_light(transfer)[pixels] @ _TO_BT709.T, 0)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * np.tanh(np.maximum(light - _KNEE, 0) / (1 - _KNEE))
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
