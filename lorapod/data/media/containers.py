"""Recognising video files, and opening them with FFmpeg. PyAV is imported on first use, as most jobs have no clips."""

import contextlib
import errno
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# .ts and .mts are not here, because TypeScript has them too. Their content shows what they are.
SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".webm", ".mkv", ".wmv", ".m4v", ".flv", ".3gp"}
    | {".m2ts", ".mpg", ".mpeg", ".vob", ".ogv", ".mxf", ".dv", ".rmvb", ".y4m", ".h264", ".hevc"}
    | {".qt", ".f4v", ".3g2", ".divx", ".m2v", ".264", ".265", ".h265", ".nut"}
)
# Other formats include playlists, through which FFmpeg would read any file or address.
_FORMATS = "mov,matroska,avi,asf,flv,mpegts,mpeg,mpegvideo,ogg,mxf,dv,rm,ivf,nut,yuv4mpegpipe,h264,hevc"
_SIGNATURES = (
    b"\x1a\x45\xdf\xa3",  # Matroska and WebM
    b"FLV",
    b"\x30\x26\xb2\x75",  # WMV
    b"\x00\x00\x01\xba",  # MPEG-PS
    b"\x00\x00\x01\xb3",  # MPEG video
    b"\x06\x0e\x2b\x34\x02\x05\x01\x01",  # MXF
    b".RMF",
    b"DKIF",  # IVF
    b"YUV4MPEG2",
)
_TS_PACKET_SIZES = (188, 192)  # MPEG-TS, and its camcorder variant
_TS_PACKETS_CHECKED = 5


def has_video_signature(path: Path) -> bool:
    """Recognise a video by its first bytes. HEIC and AVIF pictures are in the same kind of container as MP4."""
    with path.open("rb") as file:
        head = file.read(2048)
    if head[4:8] == b"ftyp":
        return not head[8:].startswith((b"hei", b"hev", b"mif", b"msf", b"avi", b"crx", b"M4A"))
    if head.startswith(b"OggS"):
        return b"\x80theora" in head or b"OVP80" in head
    return head.startswith(_SIGNATURES) or head[8:12] == b"AVI " or _is_transport_stream(head)


def _is_transport_stream(head: bytes) -> bool:
    """Look for the "G" that starts each packet. A recording may begin in the middle of one."""
    marks = b"G" * _TS_PACKETS_CHECKED
    is_binary = b"\0" in head
    return is_binary and any(head[first::size].startswith(marks) for size in _TS_PACKET_SIZES for first in range(size))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a video file, and yield its video stream. FFmpeg's errors are raised as ValueError."""
    import av

    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
    container = None
    try:
        with av.open(str(path), options=options, metadata_errors="ignore") as container:
            yield _video_stream(container)
    except av.FFmpegError as error:
        if container is None and error.errno == errno.EINVAL:  # what FFmpeg says of a format that is not on the list
            raise ValueError("it is a playlist, sound, or video in a rare format, which can be saved as MP4") from error
        if isinstance(error, av.InvalidDataError | av.EOFError):
            cause = "it is incomplete, damaged, or no video" if container is None else "it is cut off or damaged"
            raise ValueError(cause) from error
        raise ValueError(error.strerror) from error


def _video_stream(container: Any) -> Any:
    from av.codec.context import Flags
    from av.stream import Disposition

    moving = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not moving:
        raise ValueError("it has only a cover picture, and no video" if container.streams.video else "it has no video")
    best = container.streams.best("video")
    stream = best if best in moving else moving[0]
    if stream.codec_context is None:
        raise ValueError("its video is encrypted or has an unknown codec")
    stream.codec_context.flags |= Flags.unaligned  # Otherwise FFmpeg keeps a left margin that the codec crops away.
    return stream


def packets_of(stream: Any) -> Iterator[Any]:
    """Yield a stream's packets from its first keyframe on, as players do. An empty packet marks the end."""
    return itertools.dropwhile(lambda packet: packet.size and not packet.is_keyframe, stream.container.demux(stream))


def is_broadcast(stream: Any) -> bool:
    """Tell whether the container is made for streaming. Its clock may jump, and it may stop at any byte."""
    return stream.container.format.name in ("mpegts", "mpeg", "ogg")
