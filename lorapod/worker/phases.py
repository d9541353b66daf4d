"""The phases and warnings of a running action."""

import abc
import collections
import logging
import time

log = logging.getLogger(__name__)


class PhasedProgress(abc.ABC):
    """An action's current phase, the time that each phase has taken, and its warnings."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._phase = "store"
        self._phase_started = started
        self._phase_seconds: dict[str, float] = collections.defaultdict(float)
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

    def _count_phase_time(self) -> None:
        now = time.monotonic()
        self._phase_seconds[self._phase] += now - self._phase_started
        self._phase_started = now
