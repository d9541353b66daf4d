"""The colour space that a file states without an ICC profile, mostly by the code points of ITU-T H.273."""

from dataclasses import dataclass

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue, which is the order of PNG's cHRM

_D65 = (0.3127, 0.329)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
SRGB_PRIMARIES = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_BT2020_PRIMARIES = (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
# The primaries of standard-definition video are close to sRGB's, and most players show them unchanged.
_PRIMARIES = {
    1: SRGB_PRIMARIES,
    4: (0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # NTSC of 1953
    8: (0.31, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: _BT2020_PRIMARIES,
    11: (0.314, 0.351, *_P3),  # DCI-P3
    12: (*_D65, *_P3),  # Display P3
}
# Players show the curves of BT.601, BT.709 and BT.2020, and a gamma of 2.2, as if they were sRGB's.
_GAMMAS = {5: 2.8, 8: 1.0, 17: 2.6}
PQ = 16
HLG = 18


@dataclass(frozen=True)
class ColourSpace:
    primaries: Chromaticities = SRGB_PRIMARIES
    gamma: float | None = None  # None means sRGB's own curve
    hdr_transfer: int | None = None  # PQ or HLG, which replaces `gamma`
    is_limited_range: bool = False  # black is 16 and white is 235, of 255


SRGB = ColourSpace()
ADOBE_RGB = ColourSpace((*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), gamma=563 / 256)


def from_code_points(primaries: int, transfer: int) -> ColourSpace:
    """Look up H.273's numbers, which HEIF, AVIF, PNG and FFmpeg share. Unknown ones mean what players assume."""
    if transfer in (PQ, HLG):
        return ColourSpace(_PRIMARIES.get(primaries, _BT2020_PRIMARIES), hdr_transfer=transfer)
    return ColourSpace(_PRIMARIES.get(primaries, SRGB_PRIMARIES), _GAMMAS.get(transfer))
