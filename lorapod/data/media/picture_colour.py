"""What a picture says about its colours besides an ICC profile, and its pixels at more than Pillow's 8 bits."""

import dataclasses
import itertools
import re
import struct
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from lorapod.data.media import boxes, segments
from lorapod.data.media.colour_space import (
    ADOBE_RGB,
    SRGB,
    SRGB_PRIMARIES,
    Chromaticities,
    ColourSpace,
    from_code_points,
)

_ICC_CODE_POINTS = re.compile(rb"cicp\0{4}(.)(.)", re.DOTALL)
_ADOBE_RGB_INDEX = "R03"  # by the DCF standard, which cameras follow
_PNG_UNIT = 100_000


def stated_space(file: Image.Image, path: Path) -> ColourSpace | None:
    """Return the space to convert a picture from. None means that its ICC profile counts, or else sRGB."""
    profile = file.info.get("icc_profile")
    space = None
    if file.format == "PNG":
        space = _of_png(path, has_profile=bool(profile))
    elif file.format in ("HEIF", "AVIF"):
        space = _of_heif(file, path)
    elif not profile and is_adobe_rgb_by_exif(file):
        space = ADOBE_RGB
    if space is None and isinstance(profile, bytes):
        return _hdr_space_in(profile)
    return space


def is_adobe_rgb_by_exif(file: Image.Image) -> bool:
    """Tell whether a camera was set to Adobe RGB. Most cameras then embed no profile."""
    exif = file.info.get("exif")
    if not isinstance(exif, bytes) or _ADOBE_RGB_INDEX.encode() not in exif:  # much faster than parsing it
        return False
    try:
        tags = file.getexif()
        is_srgb = tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1
        return not is_srgb and tags.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == _ADOBE_RGB_INDEX
    except (OSError, ValueError, SyntaxError, LookupError, TypeError, struct.error):
        return False


def _hdr_space_in(profile: bytes) -> ColourSpace | None:
    """Read the tag by which an ICC profile names PQ or HLG, whose light its own curves cannot describe."""
    match = _ICC_CODE_POINTS.search(profile)
    if not match:
        return None
    space = from_code_points(ord(match[1]), ord(match[2]))
    return space if space.hdr_transfer else None


def _of_heif(file: Image.Image, path: Path) -> ColourSpace | None:
    properties = boxes.primary_item(path).properties
    tags = [content[4:8] for kind, content in properties if kind == b"colr" and content.startswith(b"nclx")]
    inherited = file.info.get("nclx_profile")  # libheif also looks at the tiles of a grid
    if tags:
        space = from_code_points(*struct.unpack(">HH", tags[0]))
    elif inherited:
        space = from_code_points(inherited["color_primaries"], inherited["transfer_characteristics"])
    else:
        return None
    return space if space.hdr_transfer or not file.info.get("icc_profile") else None


def _of_png(path: Path, *, has_profile: bool) -> ColourSpace | None:
    """Follow PNG's order of precedence: cICP, iCCP, sRGB, and then cHRM with gAMA."""
    with path.open("rb") as file:
        found = segments.png_chunks(file, (b"cICP", b"sRGB", b"cHRM", b"gAMA"), before=b"IDAT")
        chunks = {kind: chunk[8:-4] for kind, chunk in found}
    if b"cICP" in chunks:
        primaries, transfer, _, is_full_range = chunks[b"cICP"]
        return dataclasses.replace(from_code_points(primaries, transfer), is_limited_range=not is_full_range)
    if has_profile or b"sRGB" in chunks:
        return None
    exponent = int.from_bytes(chunks.get(b"gAMA", b"")) / _PNG_UNIT
    # Many programs write a gamma of 2.2 to mean sRGB.
    gamma = 1 / exponent if 0.1 <= exponent <= 10 and abs(2.2 * exponent - 1) > 0.05 else None
    return ColourSpace(_png_primaries(chunks.get(b"cHRM")), gamma)


def _png_primaries(content: bytes | None) -> Chromaticities:
    """Read a cHRM chunk. One that is impossible is ignored, and one that is close to sRGB's means sRGB."""
    if not content:
        return SRGB_PRIMARIES
    values = tuple(number / _PNG_UNIT for number in struct.unpack(">8I", content))
    (white_x, white_y), *corners = zip(values[::2], values[1::2], strict=True)
    edges = itertools.pairwise([*corners, corners[0]])
    sides = [(x1 - white_x) * (y2 - white_y) - (x2 - white_x) * (y1 - white_y) for (x1, y1), (x2, y2) in edges]
    surrounds_white = min(sides) > 0 or max(sides) < 0
    is_srgb = all(abs(value - usual) < 0.01 for value, usual in zip(values, SRGB.primaries, strict=True))
    return values if surrounds_white and max(values) <= 1 and not is_srgb else SRGB_PRIMARIES


def deep_pixels(file: Image.Image, path: Path) -> Any:
    """Decode a picture again, to 16-bit RGB, as HDR and linear light have visible steps at 8 bits.

    Returns None if Pillow's pixels are as good, or are the only ones to be had.
    """
    import av
    import numpy as np
    import pillow_heif

    try:
        if file.format == "PNG":
            with path.open("rb") as png:
                data = segments.bare_png(png, (b"IHDR", b"IDAT", b"IEND"))
            if data[24] == 16:  # the bit depth
                return av.CodecContext.create("png", "r").decode(av.Packet(data))[0].to_ndarray(format="rgb48le")
        elif file.format == "HEIF" and file.mode == "RGB" and file.info["bit_depth"] > 8:
            return np.asarray(pillow_heif.open_heif(path, convert_hdr_to_8bit=False))
        elif file.format == "AVIF" and file.mode == "RGB":
            item = boxes.primary_item(path).id
            with av.open(str(path), format="mov", metadata_errors="ignore") as container:
                for stream in container.streams.video:  # FFmpeg does not join the tiles of a grid
                    if stream.id == item and (stream.width, stream.height) == file.size:
                        return next(container.decode(stream)).to_ndarray(format="rgb48le")
    except av.FFmpegError:
        return None
    return None
