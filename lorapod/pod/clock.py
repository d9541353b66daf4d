"""The source of time for a pod's watchdog, which tests replace."""

from typing import Protocol


class PodClock(Protocol):
    """A clock with the interface of the `time` module, which is the one that a real pod uses."""

    def time(self) -> float:
        """Return the seconds since the epoch. The times in a pod's order are on this scale."""

    def monotonic(self) -> float:
        """Return seconds that never jump, for measuring how long something has taken."""
