"""The retry policy of all network calls: which failures are temporary, and how long to wait before the next try."""

import email.utils
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import tenacity

_T = TypeVar("_T")


class TransientError(Exception):
    """A wrapper that marks a failure as temporary. It is the only exception that a `RetryPolicy` retries.

    `failure` is raised if the policy gives up. `retry_after` is the pause that the server asked for, in seconds.
    `deadline` is the `time.monotonic()` after which no further try may start.
    """

    def __init__(self, failure: Exception, *, retry_after: float = 0, deadline: float = math.inf) -> None:
        super().__init__(failure)
        self.failure = failure
        self.retry_after = retry_after
        self.deadline = deadline


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Exponential backoff with jitter, which never pauses for less than the server asked.

    It gives up after `tries` tries, or when the next try could not start by the error's deadline. It then raises the
    failure of the last try.
    """

    first_pause: float
    longest_pause: float
    tries: float = math.inf

    def call(self, work: Callable[[], _T]) -> _T:
        return tenacity.Retrying(**self._options())(work)

    async def call_async(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async def try_once() -> _T:  # tenacity would not await what a lambda returns
            return await work()

        return await tenacity.AsyncRetrying(**self._options())(try_once)

    def _options(self) -> dict[str, Any]:
        return {
            "retry": tenacity.retry_if_exception_type(TransientError),
            "wait": self._next_pause,
            "stop": self._should_give_up,
            "retry_error_callback": _raise_failure,
        }

    def _next_pause(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait. The backoff is shortened so that a last try starts at the deadline."""
        error = _last_error(state)
        backoff = tenacity.wait_exponential(self.first_pause, self.longest_pause)(state) * random.uniform(0.75, 1.25)
        return max(error.retry_after, min(backoff, error.deadline - time.monotonic()))

    def _should_give_up(self, state: tenacity.RetryCallState) -> bool:
        error = _last_error(state)
        return state.attempt_number >= self.tries or time.monotonic() + error.retry_after >= error.deadline


def _last_error(state: tenacity.RetryCallState) -> TransientError:
    assert state.outcome is not None
    error = state.outcome.exception()
    assert isinstance(error, TransientError)
    return error


def _raise_failure(state: tenacity.RetryCallState) -> NoReturn:
    raise _last_error(state).failure


def is_transient(status: int) -> bool:
    """Return whether a store's request that got this HTTP status may succeed when it is sent again."""
    return status in (408, 409, 412, 425, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a Retry-After header asks to wait, or 0. The header holds either seconds or a date."""
    text = next((value.strip() for name, value in headers.items() if name.lower() == "retry-after"), "0")
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    try:
        date = email.utils.parsedate_to_datetime(text)
    except ValueError:
        return 0
    return max(0, date.timestamp() - time.time())
