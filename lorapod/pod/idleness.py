"""Detection of a pod that is billed but does no work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorapod.core.clock import Clock
from lorapod.core.files import total_size

_MEASUREMENTS_PER_LIMIT = 10  # few, because each one walks through every folder
_PHASES_WITH_VISIBLE_WORK = ("store", "weights", "training")


class IdleTimer:
    """The time since the job last did any work.

    A new phase or step counts as work. So does a change in the size of `folders`, because a download or the
    encoding of a dataset can take long without a new step.

    Other work, such as compiling or one long preview, shows in neither way. The worker can tell whether that has
    stalled, and takes up to `stall_seconds` to do so. In those phases the limit is longer by that time.
    """

    def __init__(self, folders: Sequence[Path], limit_seconds: float, stall_seconds: float, clock: Clock) -> None:
        self._folders = folders
        self._limit_seconds = limit_seconds
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._phase_and_step: tuple[str, int | None] | None = None
        self._size: int | None = None  # None until the folders are measured at this phase and step
        self._active_at = clock.monotonic()
        self._measured_at = self._active_at

    def has_expired(self, progress: dict[str, Any] | None) -> bool:
        """Take note of the job's latest progress, and return whether it has been idle for longer than the limit."""
        now = self._clock.monotonic()
        phase_and_step = (progress["phase"], progress.get("step", progress.get("images_done"))) if progress else None
        is_installing = bool(progress and progress["phase"] == "installing")  # the installer detects its own stalls
        if phase_and_step != self._phase_and_step or is_installing:
            self._phase_and_step = phase_and_step
            self._size = None
            self._active_at = now
            self._measured_at = now
        elif now - self._measured_at > self._limit_seconds / _MEASUREMENTS_PER_LIMIT:
            self._measure_folders(now)
        idle_seconds = now - self._active_at
        if progress and progress["phase"] not in _PHASES_WITH_VISIBLE_WORK:
            idle_seconds -= self._stall_seconds
        return idle_seconds > self._limit_seconds

    def _measure_folders(self, now: float) -> None:
        try:
            size = sum(total_size(folder) for folder in self._folders)
        except OSError:  # a failing disk must not end the watch over the pod's time
            size = self._size or 0
        if self._size is not None and size != self._size:
            self._active_at = now
        self._size = size
        self._measured_at = now
