"""The phases and warnings of a running action."""

import abc
import collections
import logging
import time

log = logging.getLogger(__name__)
# The phases before an action's steps or pictures, in their usual order.
_SETUP_PHASES = (
    *("store", "inputs", "dataset", "weights", "captioning", "restoring", "installing"),
    *("starting", "encoding", "loading", "compiling"),
)
_WORK_END = 0.98  # the fraction after the last step or picture
_UPLOAD_SHARE = 0.01  # the result itself stands for the rest


class PhasedProgress(abc.ABC):
    """An action's current phase, the time that each phase has taken, and its warnings."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._phase = "store"
        self._phase_started = started
        self._phase_seconds: dict[str, float] = collections.defaultdict(float)
        self._setup_done = 0.0
        self._fraction = 0.0
        self.warnings: list[str] = []

    @abc.abstractmethod
    def report(self) -> None:
        """Send a progress update."""

    def start_phase(self, name: str) -> None:
        self._count_phase_time()
        self._phase = name
        self.report()

    def warn(self, *messages: str) -> None:
        """Log each warning and keep it for the result, unless it has been given before."""
        for message in messages:
            if message not in self.warnings:
                log.warning("%s", message)
                self.warnings.append(message)

    def timings(self) -> dict[str, float]:
        """Return the seconds spent in each phase so far."""
        self._count_phase_time()
        return {phase: round(seconds, 3) for phase, seconds in self._phase_seconds.items()}

    def _overall_fraction(self, done: int, total: int | None, *, setup_share: float) -> float:
        """Return how far the action is, with `done` of its steps or pictures. It never goes back.

        `setup_share` is the part of the whole that the phases before them count for.
        """
        work_done = min(done / total, 1) if total else 0
        if self._phase in _SETUP_PHASES:
            self._setup_done = max(self._setup_done, _SETUP_PHASES.index(self._phase) / len(_SETUP_PHASES))
        elif self._phase != "uploading" or done:  # An action that is stopped early also uploads.
            self._setup_done = 1
        fraction = setup_share * self._setup_done + (_WORK_END - setup_share) * work_done
        if self._phase == "uploading" and work_done == 1:
            fraction += _UPLOAD_SHARE
        self._fraction = max(self._fraction, round(fraction, 4))
        return self._fraction

    def _count_phase_time(self) -> None:
        now = time.monotonic()
        self._phase_seconds[self._phase] += now - self._phase_started
        self._phase_started = now
