"""Decoders that stay open between the windows of a video.

An animation has no keyframes, and a screen recording may have only one. Without bookmarks, each window would be
decoded from the start, and the time would grow with the square of the length.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lorapod.core.threads import THREADS


class Frame(NamedTuple):
    number: int
    show: Callable[[], Image.Image]  # It works only until the next frame is decoded.


Frames = Generator[Frame, None, None]


@dataclass(eq=False)
class _Decoder:
    path: Path
    frames: Frames
    current: Frame | None = None

    @property
    def position(self) -> int:
        return self.current.number if self.current else 0

    def __iter__(self) -> Iterator[Frame]:
        """Yield the current frame again, since two windows may share it, and then the later ones."""
        for frame in itertools.chain([self.current] if self.current else [], self.frames):
            self.current = frame
            yield frame


class Bookmarks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._waiting: list[_Decoder] = []  # oldest first

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Keep decoders open during a block that reads many windows in their order, on any threads."""
        with self._lock:
            self._open_blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                self._close_surplus()

    @contextlib.contextmanager
    def resumed(self, path: Path, positions: range, otherwise: Frames) -> Iterator[Iterator[Frame]]:
        """Yield the frames of the decoder that waits furthest along in `positions`, or else those of `otherwise`."""
        with self._lock:
            usable = [each for each in self._waiting if each.path == path and each.position in positions]
            decoder = max(usable, key=lambda each: each.position, default=_Decoder(path, otherwise))
            if usable:
                self._waiting.remove(decoder)
        with contextlib.ExitStack() as on_error:
            on_error.callback(decoder.frames.close)
            yield iter(decoder)
            on_error.pop_all()
        with self._lock:
            self._waiting.append(decoder)
            self._close_surplus()

    def _close_surplus(self) -> None:
        while len(self._waiting) > (THREADS if self._open_blocks else 0):
            self._waiting.pop(0).frames.close()


BOOKMARKS = Bookmarks()
