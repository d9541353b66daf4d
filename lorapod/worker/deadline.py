"""Deciding when a job must stop, so that it has saved, uploaded and returned before its time or cost limit."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Literal

from lorapod.core.cancellation import StoppedError
from lorapod.formats import events
from lorapod.process import supervisor

StopReason = Literal["deadline", "cost_cap", "terminated"]
_POLL_SECONDS = 0.05

# Guesses for use until a save and its upload have been timed.
_SAVE_BYTES_PER_PARAMETER = 18  # the weights, Adam's two moments and the EMA in fp32, and the LoRA file
_BEST_WEIGHTS_BYTES_PER_PARAMETER = 6  # extra with validation: once in the checkpoint, and once as a LoRA file
_SAVE_BYTES_PER_SECOND = 200e6
_UPLOAD_BYTES_PER_SECOND = 50e6
# Time for the stop to reach the trainer, and for a disk that stalls. Neither shrinks with the size of the save.
_SLACK_SECONDS = 1.5


class Deadline:
    """The clock of one job, and the event that tells the job to stop.

    Counting back from the limit, it reserves a margin to post the result, and then time for the last small writes to
    the store. The rest is for training, saving and uploading.
    """

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.reason: StopReason = "terminated"
        self.started = time.monotonic()
        self._end = math.inf
        self._fastest_write_seconds = math.inf

    def limit(self, seconds: float, reason: StopReason) -> None:
        """Limit the job to `seconds`, counted from its start. Of several limits, the earliest applies."""
        margin = 0.5 + min(max(seconds, 0) / 100, 10)
        end = self.started + seconds - margin
        if end < self._end:
            self._end = end
            if not self.stop.is_set():
                self.reason = reason

    def halt(self, reason: StopReason, grace_seconds: float = 0) -> None:
        """Stop the job now, and allow it at most `grace_seconds` to save and upload."""
        self._end = min(self._end, time.monotonic() + grace_seconds + self._last_writes_seconds())
        if not self.stop.is_set():
            self.reason = reason
            self.stop.set()

    def note_write(self, seconds: float) -> None:
        """Record how long it took to write one small file to the store."""
        self._fastest_write_seconds = min(self._fastest_write_seconds, seconds)

    def seconds_left(self) -> float:
        """Return the time that remains for training, saving and uploading."""
        return self._end - self._last_writes_seconds() - time.monotonic()

    def is_overdue(self) -> bool:
        """Tell whether the time for training, saving and uploading is used up."""
        return self.seconds_left() <= 0

    def has_passed(self) -> bool:
        """Tell whether the time for the last writes is used up too."""
        return time.monotonic() >= self._end

    async def watch(
        self, terminated: asyncio.Event, is_superseded: Callable[[], bool], seconds_to_stop: Callable[[], float]
    ) -> None:
        """Set `stop` when another worker takes over, the worker is terminated, or time runs short."""
        while True:
            if is_superseded():
                self.halt("terminated")
            elif terminated.is_set():
                self.halt("terminated", supervisor.GRACE_SECONDS)
            if self.seconds_left() <= seconds_to_stop():
                self.stop.set()
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def cancel_on_stop(self) -> AsyncIterator[None]:
        """Cancel the code in the block once `stop` is set, and raise StoppedError."""
        timeout = asyncio.timeout(None)

        async def expire_on_stop() -> None:
            await self.stop.wait()
            # The short delay lets quick work finish, such as finding the price for the result's cost.
            timeout.reschedule(asyncio.get_running_loop().time() + _POLL_SECONDS)

        try:
            async with timeout:
                watcher = asyncio.create_task(expire_on_stop())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if timeout.expired():
                raise StoppedError from None
            raise

    def _last_writes_seconds(self) -> float:
        if math.isinf(self._fastest_write_seconds):
            return 2
        return 2 + 3 * self._fastest_write_seconds


class Pace:
    """The measured durations of the trainer's steps and saves, which tell how early it must be stopped."""

    def __init__(self, upload_seconds: Callable[[float], float], *, with_validation: bool = False) -> None:
        """`upload_seconds` takes a guess at the next upload's duration, and returns a better estimate."""
        self._upload_seconds = upload_seconds
        self._bytes_per_parameter = _SAVE_BYTES_PER_PARAMETER
        if with_validation:
            self._bytes_per_parameter += _BEST_WEIGHTS_BYTES_PER_PARAMETER
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=5)
        self._save_seconds: collections.deque[float] = collections.deque(maxlen=2)
        self._save_bytes = 0

    def add(self, event: events.Event) -> None:
        match event:
            case events.Ready():
                self._save_bytes = event.trainable_parameters * self._bytes_per_parameter
            case events.Step():
                self._step_seconds.append(event.seconds_per_step)
            case events.Saved(seconds=float(seconds)):
                self._save_seconds.append(seconds)

    def seconds_to_stop(self) -> float:
        """Estimate the time to finish the current step, wait for a save in progress, save again, and upload."""
        if self._step_seconds:
            stepping = 2 * max(self._step_seconds) + _SLACK_SECONDS
            save_bytes = self._save_bytes
        else:
            # Before the first step there is nothing to lose, and a guess must not keep a job from starting.
            stepping = 0
            save_bytes = 0
        saving = max(self._save_seconds, default=save_bytes / _SAVE_BYTES_PER_SECOND)
        uploading = self._upload_seconds(save_bytes / _UPLOAD_BYTES_PER_SECOND)
        return stepping + 2 * saving + 1.5 * uploading
