"""A cache for answers that many jobs need at the same moment."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lorapod.core.clock import Clock

SECONDS = 10.0  # short enough that a user who has fixed a setting does not meet the old one
_T = TypeVar("_T")


@dataclass
class _Entry:
    answer: Future[Any] = field(default_factory=Future)
    expires: float = float("inf")  # It is set once the answer has arrived.


class ShortCache:
    """Answers that are kept for a few seconds. Threads that ask together share one call. A failure is never kept."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, ask: Callable[[], _T], seconds: float = SECONDS) -> _T:
        """Return the recent answer for the key, or else the result of `ask`. The caller must not change it."""
        own = _Entry()
        with self._lock:
            now = self._clock.monotonic()
            self._entries = {each: entry for each, entry in self._entries.items() if entry.expires > now}
            entry = self._entries.setdefault(key, own)
        if entry is not own:
            if isinstance(entry.answer.exception(), KeyboardInterrupt):  # That was meant only for the other thread.
                return self.get(key, ask, seconds)
            return entry.answer.result()

        try:
            answer = ask()
        except BaseException as error:
            own.expires = float("-inf")
            own.answer.set_exception(error)
            raise
        own.expires = self._clock.monotonic() + seconds
        own.answer.set_result(answer)
        return answer

    def clear(self) -> None:
        with self._lock:
            self._entries = {}
