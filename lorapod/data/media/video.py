"""Reading clips: video files, and animated pictures."""

import bisect
import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from lorapod.data.media import images
from lorapod.data.media.bookmarks import BOOKMARKS, Frame, Frames
from lorapod.data.media.containers import SUFFIXES, has_video_signature, is_broadcast, opened
from lorapod.data.media.frames import as_shown
from lorapod.data.media.pixel_budget import DECODING
from lorapod.data.media.seeking import all_frames, frames_from
from lorapod.models.sizes import Size

if TYPE_CHECKING:
    from lorapod.data.media.scenes import SceneFinder

__all__ = ["SUFFIXES", "Clip", "count_frames", "decoding", "is_clip", "probe_clip", "read_frames"]

_FRAMES_HELD = 3  # how many pictures a clip counts as, since a decoder keeps earlier frames
_BLANK_RANGE = 24  # of 255
_CLOCK_SLACK = 0.002  # seconds: some containers round timestamps to a millisecond
_ANIMATION_SLACK = 0.0055  # seconds: a GIF rounds them to a hundredth
_CLOCK_JUMP = 1  # seconds: in a broadcast, a longer gap between frames is a jump of the clock
_TORN_END = 8  # how many frames may follow the damaged one at which a recording was stopped
_ASPECT_TOLERANCE = 0.05
# Browsers show a frame of an animation for 100 ms if it asks for 10 ms or less.
_TOO_BRIEF_MS = 10
_USUAL_MS = 100


@dataclass(frozen=True, kw_only=True)
class Clip:
    sizes: dict[int, Size]  # as shown, by the index of the frame from which each holds
    times: tuple[float, ...]  # when each frame starts, in seconds from the first
    seconds: float
    thumbnail_hashes: tuple[bytes, ...]  # of its first, last and one early frame, except blank ones, as in a fade
    finder: "SceneFinder"
    comment: str = ""  # the container's
    slack: float = _CLOCK_SLACK  # how far `times` may be off

    @property
    def size(self) -> Size:
        return self.sizes[0]

    def size_at(self, index: int) -> Size:
        return next(size for first, size in reversed(self.sizes.items()) if first <= index)

    def scenes(self) -> list[range]:
        """Return the frames of each scene. A change of the picture's shape is a cut too."""
        reshaped = [
            index
            for (_, old), (index, new) in itertools.pairwise(self.sizes.items())
            if abs(math.log(old[0] * new[1] / (old[1] * new[0]))) > _ASPECT_TOLERANCE
        ]
        return self.finder.scenes(self.times, reshaped)

    def time_of(self, index: int) -> float:
        """Return when a frame starts. The index after the last frame stands for the clip's end."""
        return self.times[index] if index < len(self.times) else self.seconds

    def frames_at(self, fps: float, start: float = 0, end: float | None = None) -> int:
        """Count the frames that the clip gives at `fps` between two times."""
        seconds = (self.seconds if end is None else end) - start
        return max(1, int((seconds - self.slack) * fps) + 1)

    def by_time(self, count: int, fps: float, start: float = 0) -> list[int]:
        """Choose the frames that are on screen at `count` ticks of `fps`, of which the first is at `start`."""
        return [bisect.bisect(self.times, start + tick / fps + self.slack) - 1 for tick in range(count)]

    def spread(self, count: int) -> list[int]:
        """Choose `count` frames, evenly spaced from the first to the last."""
        return [round(tick * (len(self.times) - 1) / max(1, count - 1)) for tick in range(count)]


def is_clip(path: Path) -> bool:
    """Recognise a video or an animated picture by its content."""
    return has_video_signature(path) or images.is_animation(path)


def probe_clip(path: Path, most_pixels: int) -> Clip:
    """Check a clip by decoding every frame, as `read_frames` will. Raises ValueError if it is not a whole clip."""
    from lorapod.data.media.scenes import SceneFinder

    probe = _probe_animation if images.is_animation(path) else _probe_video
    with decoding(path):
        return probe(path, most_pixels, SceneFinder())


def _probe_video(path: Path, most_pixels: int, finder: "SceneFinder") -> Clip:
    first = None
    # The frames at the last two powers of two. The older one lies a quarter to half of the way in.
    early_frames: collections.deque[Any] = collections.deque(maxlen=2)
    stamps: list[Any] = []
    sizes = {}
    stored_size = None
    with opened(path) as stream:
        images.require_size((stream.width, stream.height), most_pixels)
        for frame in _whole_frames(path, stream):
            if (frame.width, frame.height) != stored_size:
                stored_size = (frame.width, frame.height)
                images.require_size(stored_size, most_pixels)
                shown = as_shown(frame, stream)
                sizes[len(stamps)] = shown.size
                first = first or shown
            finder.add(frame)
            stamps.append(frame.time)
            if len(stamps).bit_count() == 1:
                early_frames.append(frame)
        if first is None:
            raise ValueError("it has no frames")
        samples = (first, as_shown(early_frames[0], stream), as_shown(frame, stream))
        times = _times(stamps, stream)
        seconds = times[-1] * len(times) / max(1, len(times) - 1)
        last_seconds = float((frame.duration or 0) * (frame.time_base or 0))
        _require_stated_length(stream, (stamps[0] or 0) + max(seconds, times[-1] + last_seconds))
        tags = {key.lower(): value for key, value in stream.container.metadata.items()}
    return Clip(
        sizes=sizes,
        times=times,
        seconds=seconds,
        thumbnail_hashes=telling_hashes(list(map(images.thumbnail_hash_of, samples))),
        finder=finder,
        comment=tags.get("comment", ""),
    )


def _whole_frames(path: Path, stream: Any) -> Iterator[Any]:
    """Yield every frame, and raise at a damaged one. A broadcast that stops in the middle of a frame ends before it."""
    frames = all_frames(path, stream)
    for index, frame in enumerate(frames):
        if not frame.is_corrupt:
            yield frame
        elif index and is_broadcast(stream) and not any(itertools.islice(frames, _TORN_END, None)):
            return
        else:
            raise ValueError(f"frame {index + 1} is damaged")


def _times(stamps: list[Any], stream: Any) -> tuple[float, ...]:
    """Turn the frames' timestamps into the times at which a player shows them."""
    rate = float(stream.guessed_rate or 25)
    if None in stamps or stamps != sorted(stamps):  # as in an AVI, which stores no display times
        return tuple(index / rate for index in range(len(stamps)))
    if is_broadcast(stream):
        gaps = (later - earlier for earlier, later in itertools.pairwise(stamps))
        return tuple(itertools.accumulate((1 / rate if gap > _CLOCK_JUMP else gap for gap in gaps), initial=0.0))
    return tuple(stamp - stamps[0] for stamp in stamps)


def _require_stated_length(stream: Any, end: float) -> None:
    # With sound, the container's duration may be that of the sound. A broadcast states none, so FFmpeg guesses it.
    if len(stream.container.streams) == 1 and not is_broadcast(stream):
        stated_seconds = (stream.container.duration or 0) / 1e6
        if end < 0.8 * stated_seconds - 1:
            raise ValueError(f"it is cut off after {end:.1f} of {stated_seconds:.1f} s")


def _probe_animation(path: Path, most_pixels: int, finder: "SceneFinder") -> Clip:
    import av

    milliseconds = [0.0]
    hashes = []
    for file in images.animation_frames(path):
        images.require_size(file.size, most_pixels)
        picture = images.read_current_frame(file)
        finder.add(av.VideoFrame.from_image(picture))
        hashes.append(images.thumbnail_hash_of(picture))
        duration = file.info.get("duration") or 0
        milliseconds.append(milliseconds[-1] + (duration if duration > _TOO_BRIEF_MS else _USUAL_MS))
    *times, seconds = (time / 1000 for time in milliseconds)
    return Clip(
        sizes={0: picture.size},
        times=tuple(times),
        seconds=seconds,
        thumbnail_hashes=telling_hashes([hashes[0], hashes[len(hashes) // 2], hashes[-1]]),
        finder=finder,
        slack=_ANIMATION_SLACK,
    )


def telling_hashes(hashes: Sequence[bytes]) -> tuple[bytes, ...]:
    """Leave out the thumbnail hashes of blank frames, which would make any two clips look alike, unless all are."""
    return tuple(filter(_has_contrast, hashes)) or tuple(hashes)


def _has_contrast(thumbnail_hash: bytes) -> bool:
    channels = (thumbnail_hash[channel::3] for channel in range(3))
    return any(max(values) - min(values) > _BLANK_RANGE for values in channels)


def count_frames(path: Path, fps: float, most_pixels: int, *, at_most: int) -> int:
    """Count the frames that a clip gives at `fps`, up to a limit. A long video is not decoded for that."""
    if not images.is_animation(path):
        with opened(path) as stream:
            stated_seconds = (stream.container.duration or 0) / 1e6
        if stated_seconds * fps > 2 * at_most:  # The margin is for a sound track that outlasts the picture.
            return at_most
    return min(at_most, probe_clip(path, most_pixels).frames_at(fps))


def read_frames(path: Path, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames at ascending `indices`, which may repeat, one at a time."""
    wanted = collections.Counter(indices)
    first = indices[0]
    start, frames = (0, _animation_frames(path)) if images.is_animation(path) else frames_from(path, first)
    with BOOKMARKS.resumed(path, range(start, first + 1), frames) as decoder:
        for index, show in decoder:
            if index in wanted:
                yield from [show()] * wanted.pop(index)
            if not wanted:
                return
        raise ValueError(f"it ends before frame {min(wanted) + 1}")


def _animation_frames(path: Path) -> Frames:
    with contextlib.closing(images.animation_frames(path)) as files:
        for index, file in enumerate(files):
            yield Frame(index, functools.partial(images.read_current_frame, file))


def decoding(path: Path) -> contextlib.AbstractContextManager[None]:
    """Wait until there is memory for a clip's frames. Read them and shrink them inside the block."""
    if images.is_animation(path):
        return images.decoding(path)
    with opened(path) as stream:
        return DECODING.reserve(_FRAMES_HELD * stream.width * stream.height)
