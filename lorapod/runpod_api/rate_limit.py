"""The pacing of one kind of request, so that a client with many jobs stays under RunPod's limit for it."""

import collections
import math
import threading

from lorapod.core.clock import Clock

_WINDOW_SECONDS = 10
_SHARE = 0.8  # of a limit; the rest is for the guard, and for requests that take longer than others to arrive


class RateLimit:
    """The turns of one kind of request, which all threads share. `allowed` is RunPod's limit for ten seconds."""

    def __init__(self, clock: Clock, allowed: int | None = None) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._turns: collections.deque[float] = collections.deque(maxlen=int(_SHARE * (allowed or 0)))
        self._held_until = -math.inf

    def hold(self, seconds: float) -> None:
        """Give no turn for this long, as a reply's Retry-After has asked."""
        with self._lock:
            self._held_until = max(self._held_until, self._clock.monotonic() + seconds)

    @property
    def held_seconds(self) -> float:
        return max(0, self._held_until - self._clock.monotonic())

    def wait_for_turn(self) -> None:
        with self._lock:
            now = self._clock.monotonic()
            turn = max(now, self._held_until)
            if self._turns and len(self._turns) == self._turns.maxlen:
                turn = max(turn, self._turns[0] + _WINDOW_SECONDS)
            self._turns.append(turn)
        if turn > now:
            self._clock.sleep(turn - now)
