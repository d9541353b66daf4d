"""Reading clips. PyAV is imported on first use, as most jobs have none."""

import bisect
import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lorapod.data.frames import as_shown
from lorapod.data.images import require_size, thumbnail_hash_of
from lorapod.data.pixel_budget import DECODING
from lorapod.models.sizes import Size

SUFFIXES = frozenset({".mp4", ".avi", ".mov", ".webm", ".mkv", ".wmv", ".m4v", ".flv", ".3gp"})
_FORMATS = "mov,matroska,avi,asf,flv"
_FRAMES_HELD = 3  # how many pictures a clip counts as, since a decoder keeps earlier frames
_BLANK_RANGE = 24  # of 255
_CLOCK_SLACK = 0.002  # seconds: some containers round timestamps to a millisecond


@dataclass(frozen=True)
class Clip:
    size: Size
    times: tuple[float, ...]  # when each frame starts, in seconds from the first
    thumbnail_hashes: tuple[bytes, ...]  # of its first, last and one early frame, except blank ones, as in a fade

    @property
    def seconds(self) -> float:
        frames = len(self.times)
        if frames > 1:
            return self.times[-1] * frames / (frames - 1)
        return 0.0

    def frames_at(self, fps: float) -> int:
        """Count the frames that the clip gives at `fps`."""
        return max(1, int((self.seconds - _CLOCK_SLACK) * fps) + 1)

    def by_time(self, count: int, fps: float) -> list[int]:
        """Choose the frames that are on screen at the first `count` ticks of `fps`."""
        return [bisect.bisect(self.times, tick / fps + _CLOCK_SLACK) - 1 for tick in range(count)]

    def spread(self, count: int) -> list[int]:
        """Choose `count` frames, evenly spaced from the first to the last."""
        return [round(tick * (len(self.times) - 1) / max(1, count - 1)) for tick in range(count)]


def is_clip(path: Path) -> bool:
    """Recognise a clip by its first bytes. HEIC and AVIF pictures are in the same kind of container as MP4."""
    with path.open("rb") as file:
        head = file.read(12)
    if head[4:8] == b"ftyp":
        return not head[8:].startswith((b"hei", b"hev", b"mif", b"msf", b"avi", b"crx", b"M4A"))
    return head.startswith((b"\x1a\x45\xdf\xa3", b"FLV", b"\x30\x26\xb2\x75")) or head[8:] == b"AVI "


def _has_contrast(thumbnail_hash: bytes) -> bool:
    channels = (thumbnail_hash[channel::3] for channel in range(3))
    return any(max(values) - min(values) > _BLANK_RANGE for values in channels)


def probe_clip(path: Path, most_pixels: int) -> Clip:
    """Check a clip by decoding every frame, as `read_frames` will. Raises ValueError if it is not a whole clip."""
    first = None
    # The frames at the last two powers of two. The older one lies a quarter to half of the way in.
    early_frames: collections.deque[Any] = collections.deque(maxlen=2)
    times: list[Any] = []
    with opened(path) as stream, _reserve(stream):
        require_size((stream.width, stream.height), most_pixels)
        for frame in stream.container.decode(stream):
            if frame.is_corrupt:
                raise ValueError(f"frame {len(times) + 1} is damaged")
            first = first or as_shown(frame, stream)
            times.append(frame.time)
            if len(times).bit_count() == 1:
                early_frames.append(frame)
        if first is None:
            raise ValueError("it has no frames")
        samples = (first, as_shown(early_frames[0], stream), as_shown(frame, stream))
        rate = float(stream.guessed_rate or 25)
        stated_seconds = 0.0
        if len(stream.container.streams) == 1:  # with sound, the container's duration may be that of the sound
            stated_seconds = (stream.container.duration or 0) / 1e6
    if None in times or times != sorted(times):  # as in an AVI, which stores no display times
        times = [index / rate for index in range(len(times))]
    hashes = tuple(map(thumbnail_hash_of, samples))
    not_blank = tuple(filter(_has_contrast, hashes))
    clip = Clip(first.size, tuple(time - times[0] for time in times), not_blank or hashes)
    if times[0] + clip.seconds < 0.8 * stated_seconds - 1:
        raise ValueError(f"it is cut off after {clip.seconds:.1f} of {stated_seconds:.1f} s")
    return clip


def count_frames(path: Path, fps: float, most_pixels: int, *, at_most: int) -> int:
    """Count the frames that a clip gives at `fps`, up to a limit. A long clip is not decoded for that."""
    with opened(path) as stream:
        stated_seconds = (stream.container.duration or 0) / 1e6
    if stated_seconds * fps > 2 * at_most:  # The margin is for a sound track that outlasts the picture.
        return at_most
    return min(at_most, probe_clip(path, most_pixels).frames_at(fps))


def read_frames(path: Path, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames at ascending `indices`, which may repeat, one at a time."""
    wanted = collections.Counter(indices)
    with opened(path) as stream:
        for index, frame in enumerate(stream.container.decode(stream)):
            if index in wanted:
                yield from [as_shown(frame, stream)] * wanted.pop(index)
            if not wanted:
                return
    raise ValueError(f"it ends before frame {min(wanted) + 1}")


def decoding(path: Path) -> contextlib.AbstractContextManager[None]:
    """Wait until there is memory for a clip's frames. Read them and shrink them inside the block."""
    with opened(path) as stream:
        return _reserve(stream)


def _reserve(stream: Any) -> contextlib.AbstractContextManager[None]:
    return DECODING.reserve(_FRAMES_HELD * stream.width * stream.height)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a clip, and yield its video stream. FFmpeg's errors are raised as ValueError."""
    import av

    try:
        # Other formats include playlists, through which FFmpeg would read any file or address.
        with av.open(str(path), options={"format_whitelist": _FORMATS}, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if stream is None:
                raise ValueError("it has no video")
            yield stream
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
