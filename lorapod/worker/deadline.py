"""When a job must stop, so that it has saved, uploaded and returned before its limit."""

import asyncio
import collections
import math
import time
from collections.abc import Callable
from typing import Literal

from lorapod.formats import events
from lorapod.process import supervisor

Reason = Literal["deadline", "cost_cap", "terminated"]
# Until a save and its upload have been timed: weights, Adam's two moments and the EMA in fp32, and the LoRA.
_BYTES_PER_PARAMETER = 18
_PICK_BYTES = 6  # more, with validation: in the checkpoint, and as a file
_SAVED_PER_SECOND, _UPLOADED_PER_SECOND = 200e6, 50e6
_SLACK_SECONDS = 1.5  # for the stop to reach the trainer, and for a disk that stalls: neither shrinks with the save


class Deadline:
    """Counting back from the limit: a margin to post the result, the last small writes, and then the work."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.reason: Reason = "terminated"
        self.needed: Callable[[], float] = lambda: 0  # to save and upload what has been trained
        self.write_seconds: Callable[[], float] = lambda: 0  # of one small file to the store
        self.started, self._end = time.monotonic(), math.inf

    def limit(self, seconds: float, reason: Reason) -> None:
        """Counted from the job's start. The nearest limit holds."""
        end = self.started + seconds - 0.5 - min(max(seconds, 0) / 100, 10)
        if end < self._end:
            self._end = end
            self.reason = self.reason if self.stop.is_set() else reason

    def halt(self, reason: Reason, grace: float = 0) -> None:
        self._end = min(self._end, time.monotonic() + grace + self._closing_seconds())
        if not self.stop.is_set():
            self.reason = reason
            self.stop.set()

    def left(self) -> float:
        """For training, saving and uploading."""
        return self._end - self._closing_seconds() - time.monotonic()

    def is_overdue(self) -> bool:
        return self.left() <= 0

    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    async def watch(self, terminated: asyncio.Event, superseded: Callable[[], bool]) -> None:
        while True:
            if superseded():
                self.halt("terminated")
            elif terminated.is_set():
                self.halt("terminated", supervisor.GRACE_SECONDS)
            if self.left() <= self.needed():
                self.stop.set()
            await asyncio.sleep(0.05)

    def _closing_seconds(self) -> float:
        write = self.write_seconds()
        return 2 + (3 * write if math.isfinite(write) else 0)


class Pace:
    """How long the trainer's steps and saves take."""

    def __init__(self, upload_seconds: Callable[[float], float], *, with_pick: bool = False) -> None:
        self._upload_seconds, self._per_parameter = upload_seconds, _BYTES_PER_PARAMETER + _PICK_BYTES * with_pick
        self._steps: collections.deque[float] = collections.deque(maxlen=5)
        self._saves: collections.deque[float] = collections.deque(maxlen=2)
        self._bytes = 0

    def add(self, event: events.Event) -> None:
        match event:
            case events.Ready():
                self._bytes = event.trainable_parameters * self._per_parameter
            case events.Step():
                self._steps.append(event.seconds_per_step)
            case events.Saved(seconds=float(seconds)):
                self._saves.append(seconds)

    def needed(self) -> float:
        """To end the step in hand, wait for a save under way, save, and upload. Before the first step there is
        nothing to lose, and no guess may keep a job from starting."""
        size = self._bytes if self._steps else 0
        save = max(self._saves, default=size / _SAVED_PER_SECOND)
        upload = self._upload_seconds(size / _UPLOADED_PER_SECOND)
        return (2 * max(self._steps) + _SLACK_SECONDS if self._steps else 0) + 2 * save + 1.5 * upload
