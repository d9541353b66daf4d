"""A decoded video frame as a player shows it."""

from typing import Any

from PIL import Image

from lorapod.data.images import flattened

_HDR = (16, 18)  # the PQ and HLG transfer functions


def as_shown(frame: Any, stream: Any) -> Image.Image:
    """Convert a frame to a picture that is upright, in SDR, with square pixels and with nothing under transparency."""
    if frame.color_trc in _HDR:
        from lorapod.data import hdr

        image = Image.fromarray(hdr.to_srgb(frame.to_ndarray(format="rgb48le"), frame.color_trc))
    elif frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        image = flattened(Image.fromarray(frame.to_ndarray(format="rgba")), "white")
    else:
        image = frame.to_image()
    aspect = stream.sample_aspect_ratio
    if aspect and aspect != 1 and 1 / 4 <= aspect <= 4:
        image = image.resize((round(image.width * aspect), image.height), Image.Resampling.BICUBIC)
    if frame.rotation:
        return image.rotate(frame.rotation, expand=True)
    return image
