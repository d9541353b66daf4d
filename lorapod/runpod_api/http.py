"""The HTTP client for RunPod, which retries after 429s, 5xx replies and lost connections, and paces its requests."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import httpx2

import lorapod
from lorapod.core.advice import Advice
from lorapod.core.clock import Clock
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.retries import RetryPolicy, TransientError, retry_after
from lorapod.runpod_api.rate_limit import RateLimit

KEYS_PAGE = "https://console.runpod.io/user/settings"
_TIMEOUT = httpx2.Timeout(30, connect=10)
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_QUEUE_LIMITS = {"run": 1000, "status": 2000, "cancel": 100}  # for each endpoint, in ten seconds
_FIX_BY_STATUS = {
    401: f"Set {{key}} to a key from {KEYS_PAGE}",
    402: "Add credit at https://console.runpod.io/user/billing",
    403: f"Give {{key}} permission for this at {KEYS_PAGE}",
}


class RefusedError(JobError):
    """RunPod refused the call and did nothing."""

    def __init__(self, action: str, status: int, detail: str) -> None:
        fix = _FIX_BY_STATUS.get(status, "Check the settings that you gave").format(key=Advice.RUNPOD_KEY)
        super().__init__("runpod", f"RunPod refused to {action} (HTTP {status}: {detail}). {fix}.")
        self.status = status
        self.detail = detail


class UnreachableError(JobError):
    """RunPod was busy or did not answer. If it `may_have_acted`, check what happened before repeating the call."""

    def __init__(self, action: str, cause: str, *, may_have_acted: bool, status: int | None = None) -> None:
        message = f"A request to RunPod to {action} failed ({cause}). Check your network connection, and try again."
        super().__init__("runpod", message)
        self.cause = cause
        self.may_have_acted = may_have_acted
        self.status = status  # None if there was no usable reply


class Api:
    """One of RunPod's HTTP APIs. A call that fails is retried for `retry_seconds`, with at most `tries` tries."""

    def __init__(
        self,
        base_url: str,
        key: str | None,
        retry_seconds: float,
        *,
        tries: float = math.inf,
        timeout: httpx2.Timeout | float = _TIMEOUT,
        clock: Clock | None = None,
    ) -> None:
        key = _checked_key(key)
        self._redactor = Redactor([key])
        self._retry_seconds = retry_seconds
        self._clock = clock or Clock()
        self._rate_limits: dict[tuple[str, ...], RateLimit] = {}
        self._retries = RetryPolicy(first_pause=0.25, longest_pause=10, tries=tries)
        headers = {"Authorization": f"Bearer {key}", "User-Agent": f"lorapod/{lorapod.__version__}"}
        self._client = httpx2.Client(base_url=base_url, headers=headers, timeout=timeout)

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, path: str, action: str, body: Any = None, *, once: bool = False, **query: Any) -> Any:
        """Send a request and return the JSON of the reply. `action` completes the sentence "RunPod refused to ...".

        Set `once` for a call that must not take effect twice, such as renting a pod. It is then retried only after a
        failure which shows that RunPod did not act on it.
        """
        return self.call_with_headers(method, path, action, body, once=once, **query)[0]

    def call_with_headers(
        self, method: str, path: str, action: str, body: Any = None, *, once: bool = False, **query: Any
    ) -> tuple[Any, httpx2.Headers]:
        """Send a request as `call` does, and return the reply's JSON and its headers."""
        deadline = time.monotonic() + self._retry_seconds
        content = None if body is None else json.dumps(body).encode()
        headers = {} if body is None else {"Content-Type": "application/json"}
        rate_limit = self._rate_limit_of(method, path)

        def try_once() -> tuple[Any, httpx2.Headers]:
            if rate_limit.held_seconds > self._retry_seconds:
                raise UnreachableError(action, "HTTP 429", may_have_acted=False, status=429)
            rate_limit.wait_for_turn()
            try:
                reply = self._client.request(method, path, content=content, headers=headers, params=query or None)
                if reply.is_success:
                    answer = reply.json() if reply.content else None
                    return answer, reply.headers
            except (httpx2.HTTPError, ValueError) as error:
                may_have_acted = once and not isinstance(error, _NEVER_SENT)
                failure = UnreachableError(action, type(error).__name__, may_have_acted=may_have_acted)
                pause = 0.0
            else:
                status = reply.status_code
                if status not in (408, 429) and status < 500:
                    raise RefusedError(action, status, self._redactor.text(_detail_of(reply)))
                may_have_acted = once and status != 429
                failure = UnreachableError(action, f"HTTP {status}", may_have_acted=may_have_acted, status=status)
                pause = retry_after(reply.headers)
                if status == 429:
                    rate_limit.hold(pause)
            if failure.may_have_acted:
                raise failure
            raise TransientError(failure, retry_after=pause, deadline=deadline)

        return self._retries.call(try_once)

    def find(self, path: str, action: str) -> Any:
        """Return the JSON at `path`, or None if RunPod has no such thing."""
        try:
            return self.call("GET", path, action)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def events(self, path: str, seconds: float, headers: dict[str, str], **query: Any) -> Iterator[Any]:
        """Yield the data of the server-sent events that arrive within `seconds`. A failure ends them silently."""
        deadline = time.monotonic() + seconds
        timeout = httpx2.Timeout(10, read=seconds)
        with (
            contextlib.suppress(httpx2.HTTPError),
            self._client.stream("GET", path, headers=headers, params=query, timeout=timeout) as reply,
        ):
            if not reply.is_success:
                return
            for line in reply.iter_lines():
                if line.startswith("data:"):
                    with contextlib.suppress(ValueError):
                        yield json.loads(line.removeprefix("data:"))
                if time.monotonic() > deadline:
                    return

    def _rate_limit_of(self, method: str, path: str) -> RateLimit:
        """Return the limit of a request's kind. Each kind has its own, so that no poll delays the end of a bill."""
        first, _, rest = path.partition("/")
        operation = rest.partition("/")[0]
        allowed = _QUEUE_LIMITS.get(operation)
        kind = (method, first, operation if allowed else "")
        return self._rate_limits.setdefault(kind, RateLimit(self._clock, allowed))


def _checked_key(key: str | None) -> str:
    key = (key or "").strip()
    if key and key.isascii() and key.isprintable():
        return key
    problem = "not a valid key" if key else "not set"
    raise JobError(
        "invalid_request", f"{Advice.RUNPOD_KEY_IS} {problem}. Create a key at {KEYS_PAGE}, and {Advice.SAVE_THE_KEY}."
    )


def _detail_of(reply: httpx2.Response) -> str:
    """Return RunPod's own explanation of a refusal, as one short line."""
    try:
        body = reply.json()
        details = [str(body[key]) for key in ("detail", "error", "errors") if body.get(key)]
        text = " ".join(details) or str(body["title"])
    except (ValueError, AttributeError, KeyError):
        text = reply.reason_phrase
    return " ".join(text.split())[:300].rstrip(".")
