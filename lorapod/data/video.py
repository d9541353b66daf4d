"""Reading clips. PyAV is imported on first use, as most jobs have none."""

import bisect
import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lorapod.data.images import flattened, likeness_of, require_size
from lorapod.models.sizes import Size

SUFFIXES = frozenset({".mp4", ".avi", ".mov", ".webm", ".mkv", ".wmv", ".m4v", ".flv", ".3gp"})
_HDR = (16, 18)  # the PQ and HLG transfer functions
_FORMATS = "mov,matroska,avi,asf,flv"
_BLANK_RANGE = 24  # of 255
_CLOCK_SLACK = 0.002  # seconds: some containers round timestamps to a millisecond


@dataclass(frozen=True)
class Clip:
    size: Size
    times: tuple[float, ...]  # when each frame starts, in seconds from the first
    likenesses: tuple[bytes, ...]  # of its first, last and one early frame, less any that are blank, as in a fade

    @property
    def seconds(self) -> float:
        frames = len(self.times)
        return self.times[-1] * frames / (frames - 1) if frames > 1 else 0.0

    def frames_at(self, fps: float) -> int:
        """How many frames the clip gives at `fps`."""
        return max(1, int((self.seconds - _CLOCK_SLACK) * fps) + 1)

    def by_time(self, count: int, fps: float) -> list[int]:
        """The frames on screen at the first `count` ticks of `fps`."""
        return [bisect.bisect(self.times, tick / fps + _CLOCK_SLACK) - 1 for tick in range(count)]

    def spread(self, count: int) -> list[int]:
        """`count` frames from the first to the last, evenly."""
        return [round(tick * (len(self.times) - 1) / max(1, count - 1)) for tick in range(count)]


def is_clip(path: Path) -> bool:
    """By content. HEIC and AVIF pictures are in the same kind of container as MP4."""
    with path.open("rb") as file:
        head = file.read(12)
    if head[4:8] == b"ftyp":
        return not head[8:].startswith((b"hei", b"hev", b"mif", b"msf", b"avi", b"crx", b"M4A"))
    return head.startswith((b"\x1a\x45\xdf\xa3", b"FLV", b"\x30\x26\xb2\x75")) or head[8:] == b"AVI "


def _has_contrast(likeness: bytes) -> bool:
    return any(max(likeness[channel::3]) - min(likeness[channel::3]) > _BLANK_RANGE for channel in range(3))


def probe_clip(path: Path, most_pixels: int) -> Clip:
    """Decodes every frame, as `read_frames` will. Raises ValueError for what is not a whole clip."""
    first = None
    marks: collections.deque[Any] = collections.deque(maxlen=2)  # the older lies a quarter to half of the way in
    stamps: list[Any] = []
    with _opened(path) as stream:
        require_size((stream.width, stream.height), most_pixels)
        for frame in stream.container.decode(stream):
            if frame.is_corrupt:
                raise ValueError(f"frame {len(stamps) + 1} is damaged")
            first = first or _as_shown(frame, stream)
            stamps.append(frame.time)
            if len(stamps).bit_count() == 1:
                marks.append(frame)
        if first is None:
            raise ValueError("it has no frames")
        looks = tuple(map(likeness_of, (first, _as_shown(marks[0], stream), _as_shown(frame, stream))))
        rate = float(stream.guessed_rate or 25)
        # With sound, the container's duration may be that of the sound.
        promised = (stream.container.duration or 0) / 1e6 if len(stream.container.streams) == 1 else 0
    if None in stamps or stamps != sorted(stamps):  # as in an AVI, which stores no display times
        stamps = [index / rate for index in range(len(stamps))]
    clip = Clip(first.size, tuple(stamp - stamps[0] for stamp in stamps), tuple(filter(_has_contrast, looks)) or looks)
    if stamps[0] + clip.seconds < 0.8 * promised - 1:
        raise ValueError(f"it is cut off after {clip.seconds:.1f} of {promised:.1f} s")
    return clip


def read_frames(path: Path, indices: Sequence[int]) -> Iterator[Image.Image]:
    """The frames at ascending `indices`, which may repeat, one at a time."""
    wanted = collections.Counter(indices)
    with _opened(path) as stream:
        for index, frame in enumerate(stream.container.decode(stream)):
            if index in wanted:
                yield from [_as_shown(frame, stream)] * wanted.pop(index)
            if not wanted:
                return
    raise ValueError(f"it ends before frame {min(wanted) + 1}")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import av

    try:
        # Other formats include playlists, through which FFmpeg would read any file or address.
        with av.open(str(path), options={"format_whitelist": _FORMATS}, metadata_errors="ignore") as container:
            if (stream := container.streams.best("video")) is None:
                raise ValueError("it has no video")
            yield stream
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    """Upright, in SDR, with square pixels and with nothing under transparency."""
    if frame.color_trc in _HDR:
        from lorapod.data import hdr

        image = Image.fromarray(hdr.to_srgb(frame.to_ndarray(format="rgb48le"), frame.color_trc))
    elif frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        image = flattened(Image.fromarray(frame.to_ndarray(format="rgba")), "white")
    else:
        image = frame.to_image()
    if (aspect := stream.sample_aspect_ratio) and aspect != 1 and 1 / 4 <= aspect <= 4:
        image = image.resize((round(image.width * aspect), image.height), Image.Resampling.BICUBIC)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
