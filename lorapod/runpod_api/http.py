"""Calls to RunPod that ride out 429s, 5xx replies and lost connections."""

import contextlib
import json
import random
import time
from collections.abc import Iterator
from typing import Any

import httpx2

import lorapod
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.retries import retry_after

KEYS_PAGE = "https://console.runpod.io/user/settings"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_FIXES = {
    401: f"set RUNPOD_API_KEY to a key from {KEYS_PAGE}",
    402: "add credit at https://console.runpod.io/user/billing",
    403: f"give the key in RUNPOD_API_KEY this permission at {KEYS_PAGE}",
}


class RefusedError(JobError):
    """RunPod has answered no, and done nothing."""

    def __init__(self, what: str, status: int, detail: str) -> None:
        fix = _FIXES.get(status, "check what was asked for")
        super().__init__("runpod", f"RunPod would not {what} (HTTP {status}: {detail}): {fix}.")
        self.status, self.detail = status, detail


class UnreachableError(JobError):
    """Trouble that may pass. If RunPod `may_have_acted`, the call must not be repeated blindly."""

    def __init__(self, what: str, cause: str, *, may_have_acted: bool) -> None:
        super().__init__("runpod", f"RunPod could not be asked to {what} ({cause}): check the network, and try again.")
        self.may_have_acted = may_have_acted


class Api:
    def __init__(self, base_url: str, key: str | None, patience: float) -> None:
        """A call is tried for `patience` seconds."""
        key = (key or "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise JobError(
                "invalid_request",
                f"RUNPOD_API_KEY is {'not a key' if key else 'not set'}: make one at {KEYS_PAGE}, and "
                f"{Advice.SAVE_THE_KEY}.",
            )
        self._patience, self._redactor = patience, Redactor([key])
        headers = {"Authorization": f"Bearer {key}", "User-Agent": f"lorapod/{lorapod.__version__}"}
        self._client = httpx2.Client(base_url=base_url, headers=headers, timeout=httpx2.Timeout(30, connect=10))

    def call(self, method: str, path: str, what: str, body: Any = None, *, once: bool = False, **query: Any) -> Any:
        """`what` finishes "RunPod would not ...". A call that must act only `once` is repeated only if it
        cannot have acted."""
        pause, give_up = _FIRST_PAUSE, time.monotonic() + self._patience
        content = None if body is None else json.dumps(body).encode()
        headers = {} if body is None else {"Content-Type": "application/json"}
        while True:
            asked = 0.0
            try:
                reply = self._client.request(method, path, content=content, headers=headers, params=query or None)
                if reply.is_success:
                    return reply.json() if reply.content else None
                if reply.status_code not in (408, 429) and reply.status_code < 500:
                    raise RefusedError(what, reply.status_code, self._redactor.text(_detail(reply)))
                cause, is_unsure, asked = (
                    f"HTTP {reply.status_code}",
                    reply.status_code != 429,
                    retry_after(reply.headers),
                )
            except (httpx2.HTTPError, ValueError) as error:
                cause, is_unsure = type(error).__name__, not isinstance(error, _UNSENT)
            wait = max(asked, pause * random.uniform(0.75, 1.25))
            if (once and is_unsure) or time.monotonic() + wait > give_up:
                raise UnreachableError(what, cause, may_have_acted=once and is_unsure)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def find(self, path: str, what: str) -> Any:
        """None if there is no such thing."""
        try:
            return self.call("GET", path, what)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def events(self, path: str, seconds: float, headers: dict[str, str], **query: Any) -> Iterator[Any]:
        """The data of the server-sent events that come within `seconds`. Any failure just ends them."""
        end, timeout = time.monotonic() + seconds, httpx2.Timeout(10, read=seconds)
        with (
            contextlib.suppress(httpx2.HTTPError),
            self._client.stream("GET", path, headers=headers, params=query, timeout=timeout) as reply,
        ):
            for line in reply.iter_lines() if reply.is_success else ():
                if line.startswith("data:"):
                    with contextlib.suppress(ValueError):
                        yield json.loads(line[5:])
                if time.monotonic() > end:
                    return


def _detail(reply: httpx2.Response) -> str:
    try:
        body = reply.json()
        text = " ".join(str(body[key]) for key in ("detail", "error", "errors") if body.get(key)) or str(body["title"])
    except (ValueError, AttributeError, KeyError):
        text = reply.reason_phrase
    return " ".join(text.split())[:300].rstrip(".")
