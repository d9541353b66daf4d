"""A clip's frames as a player shows them."""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from PIL import Image, PngImagePlugin

from lorapod.data.media import boxes, images
from lorapod.data.media.colour_space import SRGB, from_code_points
from lorapod.models.sizes import Size

_UNSPECIFIED = 2  # FFmpeg's number for a colour matrix that the file does not state
# The colour matrices that FFmpeg's scaler cannot convert.
_UNREAD_MATRICES = {8: "YCgCo", 10: "constant-luminance BT.2020", 14: "ICtCp", 15: "Dolby Vision's IPT"}
_CODECS_WITH_SEI = ("h264", "hevc")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop the alpha


class _Track(NamedTuple):
    """What counts for all frames of a clip, but does not come with each of them."""

    crop: boxes.Rectangle | None
    matrix: bytes | None
    profile: bytes | None = None


def decoded(packets: Iterable[Any], stream: Any) -> Iterator[Any]:
    """Decode a stream's packets, from a keyframe on."""
    decode = decoder_of(stream)
    return (frame for packet in packets for frame in decode(packet))


def decoder_of(stream: Any) -> Callable[[Any], list[Any]]:
    """Return a function from a packet to its frames. They keep the transparency that WebM stores beside them."""
    import av

    codec = _codec_of(stream)
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not (has_alpha and codec in _ALPHA_DECODERS):
        return lambda packet: packet.decode()
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[codec], "r"))
    for tag in ("color_primaries", "color_trc", "colorspace", "color_range"):  # as the container states them
        setattr(decoder, tag, getattr(stream.codec_context, tag))
    return decoder.decode


def as_shown(frame: Any, stream: Any) -> Image.Image:
    """Convert a frame to a picture that is cropped, upright, in sRGB, with square pixels and with no transparency."""
    track = _track_of(stream, (frame.width, frame.height))
    if _codec_of(stream) == "png":  # Its profile has a name. PyAV 18 frees that twice, which crashes the process.
        frame = _filtered(frame, "sidedata", mode="delete", type="ICC_PROFILE")
    # An interlaced frame is rebuilt from its first field, since the second one shows a later moment.
    whole = _filtered(frame, "estdif", mode="frame") if frame.interlaced_frame else frame
    image = _in_srgb(whole, _side_data(frame, "ICC_PROFILE") or track.profile)
    if track.crop:
        image = image.crop(track.crop)
    aspect = stream.sample_aspect_ratio  # FFmpeg puts a display matrix's stretch into this too
    if aspect and aspect != 1 and 1 / 4 <= aspect <= 4:
        image = image.resize((max(1, round(image.width * aspect)), image.height), Image.Resampling.BICUBIC)
    matrix = _side_data(frame, "DISPLAYMATRIX") or track.matrix
    return _turned(image, matrix) if matrix else image


def _codec_of(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)


def _track_of(stream: Any, size: Size) -> _Track:
    demuxer = stream.container.format.name.partition(",")[0]
    if demuxer not in ("mov", "matroska") and _codec_of(stream) not in (*_CODECS_WITH_SEI, "png"):
        return _Track(None, None)
    path = Path(stream.container.name)
    status = path.stat()
    return _read_track(path, demuxer, stream.index, size, (status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=64)
def _read_track(path: Path, demuxer: str, index: int, size: Size, _version: tuple[int, int]) -> _Track:
    """Read a clip's crop, and its first frame's matrix or profile. H.264 and HEVC may state a matrix only once."""
    import av

    with av.open(str(path), format=demuxer, metadata_errors="ignore") as container:
        stream: Any = container.streams[index]
        crop = None
        if demuxer == "mov":
            crop = boxes.mp4_crop(path, index, size)
        elif demuxer == "matroska":
            crop = boxes.matroska_crop(path, [video.index for video in container.streams.video].index(index), size)
        # The code that reads the frames judges a damaged start.
        with contextlib.suppress(av.FFmpegError, StopIteration, *images.ERRORS):
            if _codec_of(stream) in _CODECS_WITH_SEI:
                return _Track(crop, _side_data(next(container.decode(stream)), "DISPLAYMATRIX"))
            if _codec_of(stream) == "png":
                first = PngImagePlugin.PngImageFile(io.BytesIO(bytes(next(container.demux(stream)))))
                return _Track(crop, None, first.info.get("icc_profile"))
        return _Track(crop, None)


def _side_data(frame: Any, kind: str) -> bytes | None:
    data = frame.side_data.get(kind)
    return None if data is None else bytes(data)


def _filtered(frame: Any, name: str, **options: str) -> Any:
    """Pass one frame through an FFmpeg filter."""
    import av

    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1/1000",
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, graph.add(name, **options), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


def _in_srgb(frame: Any, profile: bytes | None) -> Image.Image:
    space = from_code_points(frame.color_primaries, frame.color_trc)
    if frame.colorspace in _UNREAD_MATRICES:
        raise ValueError(f"its colours are stored as {_UNREAD_MATRICES[frame.colorspace]}; export it in BT.709")
    matrix = None
    if frame.colorspace == _UNSPECIFIED and not (frame.format.is_rgb or frame.format.has_palette):
        # FFmpeg would take BT.601's matrix. Players go by the primaries and the size.
        if space.hdr_transfer or frame.color_primaries == 9:
            matrix = "BT2020"
        elif frame.width >= 1280 or frame.height > 576:
            matrix = "ITU709"
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if space.hdr_transfer or (space != SRGB and not profile):
        from lorapod.data.media.srgb import to_srgb

        image = to_srgb(frame.to_ndarray(format="rgb48le", src_colorspace=matrix), space)
        if has_alpha:
            image.putalpha(Image.fromarray(frame.to_ndarray(format="rgba")).getchannel("A"))
    else:
        pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", src_colorspace=matrix)
        image = images.in_srgb(Image.fromarray(pixels), profile)
    return images.flattened(image, "white")


def _turned(image: Image.Image, matrix: bytes) -> Image.Image:
    """Apply a display matrix's mirror and turn. It takes (x, y) to (a * x + c * y, b * x + d * y), with y downwards."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if a * d < b * c:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        a, b = -a, -b
    clockwise = round(math.degrees(math.atan2(b, a)))
    return image.rotate(-clockwise, Image.Resampling.BICUBIC, expand=clockwise % 90 == 0)
