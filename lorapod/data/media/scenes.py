"""Finding a video's scenes.

FFmpeg's scdet filter measures how much each frame differs from the one before it. Its own threshold would take
flashes and fast pans for cuts, and miss cuts between similar shots. So each change is judged by those around it.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SIDE = 24  # of a thumbnail. At this size, grain and small motions hardly count.
_NEARBY_SECONDS = 0.25
_MIN_NEARBY_FRAMES = 3
# Changes are mean differences, in percent of white.
_MIN_CUT = 3.5
_CUT_RATIO = 3  # A cut is this many times the usual change around it,
_CUT_MARGIN = 8  # or, amid fast motion, this much more than it
_FAST_CUT_RATIO = 1.5  # and this many times it.
_FLASH_LEVELS = 8  # of 255: how much brighter than its surroundings a flash is
_BLEND_SECONDS = (0.125, 0.25, 0.5, 1.0)  # half the lengths at which dissolves and fades are looked for
_MIN_BLEND = 8  # the change from one end of a blend to the other
_BLEND_ERROR = 0.3  # how far a blend's frames may lie from a mix of its ends, as a share of that change
_BLANK_DEVIATION = 3  # of 255
_SAME_SCENE_CORRELATION = 0.6
_BLACK = 4  # of 255
_BAR_LEVELS = 8  # of 255: how far the bars around a picture may stray from their colour
_MIN_PICTURE_SHARE = 0.1  # Less is a small thing on a plain ground.


class SceneFinder:
    """Takes a video's frames one by one, and keeps a thumbnail of each."""

    def __init__(self) -> None:
        from av.filter import Graph
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        self._graph = Graph()
        source = self._graph.add_buffer(width=_SIDE, height=_SIDE, format="rgb24", time_base=Fraction(1))
        self._graph.link_nodes(source, self._graph.add("scdet", "threshold=100"), self._graph.add("buffersink"))
        self._graph.configure()
        self._pixels = bytearray()
        self._changes: list[float] = []
        self._is_picture = np.ones(_SIDE * _SIDE, bool)  # for each pixel of a thumbnail

    def add(self, frame: Any) -> None:
        import av

        small = self._reformatter.reformat(frame, _SIDE, _SIDE, "rgb24", interpolation="AREA", threads=1).to_ndarray()
        self._pixels += small.tobytes()
        self._graph.push(av.VideoFrame.from_ndarray(small, format="rgb24"))  # a new frame, with no colour tags
        scored: Any = self._graph.pull()
        self._changes.append(float(scored.metadata["lavfi.scd.mafd"]))

    def scenes(self, times: Sequence[float], forced_cuts: Iterable[int] = ()) -> list[range]:
        """Return the frames of each scene. Those of dissolves and fades belong to none."""
        self._leave_out_bars()
        count = len(times)
        bounds = sorted({0, count, *self._cuts(times), *(cut for cut in forced_cuts if cut < count)})
        scenes = []
        for first, end in itertools.pairwise(bounds):
            is_blended = self._blends(times, first, end)
            for blended, run in itertools.groupby(range(first, end), is_blended.__contains__):
                frames = list(run)
                if not blended:
                    scenes.append(range(frames[0], frames[-1] + 1))
        return scenes

    def thumbnail_hash(self, index: int) -> bytes:
        """Shrink a frame to 8x8 RGB, for finding near-duplicates."""
        cells = self._thumbnail(index).reshape(8, _SIDE // 8, 8, _SIDE // 8, 3)
        return bytes(cells.mean(axis=(1, 3)).round().astype(np.uint8))

    def is_black(self, index: int) -> bool:
        return bool(self._thumbnail(index).max() < _BLACK)

    def _thumbnail(self, index: int) -> NDArray[np.float32]:
        values = _SIDE * _SIDE * 3
        return np.frombuffer(self._pixels, np.uint8, values, index * values).astype(np.float32)

    def _picture(self, index: int) -> NDArray[np.float32]:
        """Return a thumbnail's pixels without its bars, in the shape (pixel, rgb)."""
        return self._thumbnail(index).reshape(-1, 3)[self._is_picture]

    def _leave_out_bars(self) -> None:
        """Find plain bars, such as those around a wide video in an upright post. They make any two shots look alike."""
        pixels = np.frombuffer(self._pixels, np.uint8).reshape(-1, _SIDE * _SIDE, 3)  # (frame, pixel, rgb)
        corner = pixels[0, 0].astype(np.int16)
        strays = np.maximum(pixels.max(axis=0) - corner, corner - pixels.min(axis=0)).max(axis=1)
        is_picture = strays > _BAR_LEVELS
        if is_picture.mean() >= _MIN_PICTURE_SHARE:
            self._is_picture = is_picture

    def _cuts(self, times: Sequence[float]) -> list[int]:
        """Return the first frame after each hard cut."""
        share = float(self._is_picture.mean())
        changes = [change / share for change in self._changes[: len(times)]]
        cuts = []
        flash_end = 0
        for index, change in enumerate(changes):
            if change < _MIN_CUT or index <= flash_end:
                continue
            first = min(bisect.bisect_left(times, times[index] - _NEARBY_SECONDS), index - _MIN_NEARBY_FRAMES)
            end = max(bisect.bisect(times, times[index] + _NEARBY_SECONDS), index + 1 + _MIN_NEARBY_FRAMES)
            nearby = sorted(changes[max(1, first) : index] + changes[index + 1 : end])
            # The largest may be another cut. The median would be 0 in a cartoon, which shows each drawing twice.
            usual = nearby[-2:][0] if nearby else change
            if change < min(_CUT_RATIO * usual, max(usual + _CUT_MARGIN, _FAST_CUT_RATIO * usual)):
                continue
            flash_end = self._end_of_flash(index, min(end, len(times)))
            if not flash_end:
                cuts.append(index)
        return cuts

    def _end_of_flash(self, index: int, end: int) -> int:
        """Return the frame before `end` at which the scene is back after a flash at `index`, or 0 if it is none."""
        before, lit = self._picture(index - 1), self._picture(index)
        if lit.mean() < before.mean() + _FLASH_LEVELS:
            return 0
        jump = _change(before, lit)
        return next((later for later in range(index + 1, end) if _change(before, self._picture(later)) < jump / 2), 0)

    def _blends(self, times: Sequence[float], first: int, end: int) -> set[int]:
        """Return the frames between two cuts that are part of a dissolve or a fade."""
        blended: set[int] = set()
        frame_seconds = (times[end - 1] - times[first]) / max(1, end - first - 1)
        if frame_seconds <= 0:
            return blended
        for reach in {max(2, round(seconds / frame_seconds)) for seconds in _BLEND_SECONDS}:
            for start in range(first, end - 2 * reach, max(1, reach // 4)):
                if self._is_blend(start, reach):
                    blended.update(range(start + 1, start + 2 * reach))
        return blended

    def _is_blend(self, start: int, reach: int) -> bool:
        """Tell whether the frame after `reach` frames is an even mix of two unlike pictures, that far to each side."""
        before, after = self._picture(start), self._picture(start + 2 * reach)
        change = _change(before, after)
        if change < _MIN_BLEND or _change(self._picture(start + reach), (before + after) / 2) > _BLEND_ERROR * change:
            return False
        details = [pixels - pixels.mean(axis=0) for pixels in (before, after)]
        weaker, stronger = sorted(float(detail.std()) for detail in details)
        if weaker < _BLANK_DEVIATION:  # a fade, unless there was no picture to begin with
            return stronger > 3 * _BLANK_DEVIATION
        return bool((details[0] * details[1]).mean() < _SAME_SCENE_CORRELATION * weaker * stronger)


def _change(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    return float(np.abs(first - second).mean()) * 100 / 256
