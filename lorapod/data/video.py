"""Reading clips. PyAV is imported on first use, as most jobs have none."""

import bisect
import collections
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from lorapod.data.buckets import Size

if TYPE_CHECKING:
    import av

SUFFIXES = frozenset({".mp4", ".avi", ".mov", ".webm", ".mkv", ".wmv", ".m4v", ".flv"})
_CLOCK_SLACK = 0.002  # seconds: some containers round timestamps to a millisecond


@dataclass(frozen=True)
class Clip:
    size: Size
    times: tuple[float, ...]  # when each frame starts, in seconds from the first

    @property
    def seconds(self) -> float:
        frames = len(self.times)
        return self.times[-1] * frames / (frames - 1) if frames > 1 else 0.0

    def frames_at(self, fps: float) -> int:
        """How many frames the clip gives at `fps`."""
        return max(1, int((self.seconds - _CLOCK_SLACK) * fps) + 1)

    def by_time(self, count: int, fps: float, position: float) -> list[int]:
        """The frames on screen at `count` ticks of `fps`; `position` (0 to 1) places the window."""
        first = int(position * (self.frames_at(fps) - count + 1))
        return [bisect.bisect(self.times, (first + tick) / fps + _CLOCK_SLACK) - 1 for tick in range(count)]

    def spread(self, count: int) -> list[int]:
        """`count` frames from the first to the last, evenly."""
        return [round(tick * (len(self.times) - 1) / max(1, count - 1)) for tick in range(count)]


def fit_frames(count: int) -> int:
    """The video VAE takes 4n+1 frames; other counts are mapped as the stock pipeline maps them."""
    return count // 4 * 4 + 1


def probe_clip(path: Path) -> Clip:
    """Reads every timestamp but decodes one frame. Raises ValueError for what is not a clip."""
    import av

    try:
        with av.open(str(path)) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            packets = [(p.pts, p.dts) for p in container.demux(stream) if p.size and not p.is_discard]
            stamps = sorted(pts for pts, _ in packets if pts is not None)
            if stream.time_base and stamps and len(stamps) == len(packets):
                times = [float((stamp - stamps[0]) * stream.time_base) for stamp in stamps]
            else:
                times = [index / float(stream.guessed_rate or 25) for index in range(len(packets))]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    return Clip(next(read_frames(path, [0])).size, tuple(times))


def read_frames(path: Path, indices: list[int]) -> Iterator[Image.Image]:
    """The frames at ascending `indices`, which may repeat, one at a time."""
    import av

    wanted = collections.Counter(indices)
    try:
        with av.open(str(path)) as container:
            for index, frame in enumerate(container.decode(video=0)):
                if index in wanted:
                    yield from [_upright(frame)] * wanted.pop(index)
                if not wanted:
                    return
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    raise ValueError(f"it ends before frame {min(wanted) + 1}")


def _upright(frame: "av.VideoFrame") -> Image.Image:
    image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
