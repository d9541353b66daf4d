"""Timeouts and retries for huggingface_hub, in the places where its defaults would hang or fail a job."""

import functools
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_session, hf_raise_for_status, set_client_factory
from huggingface_hub.utils import build_hf_headers, http_backoff, validate_repo_id  # type: ignore[attr-defined]

SILENT_SECONDS = 90  # how long the Hub may send nothing


@functools.cache
def limit_waits(on_reply: Callable[[httpx2.Response], None] | None = None) -> None:
    """Give every request of huggingface_hub a timeout, and pass every reply to `on_reply`.

    The library waits for ever on a silent server. Its listings override a client's own timeout, so a hook sets it on
    each request. It makes a new client after a failed connection, so the hooks are added by its client factory.
    """
    request_hooks = [*_library_request_hooks(), _set_missing_timeouts]
    response_hooks = [on_reply] if on_reply else []

    def new_client() -> httpx2.Client:
        hooks: dict[str, list[Callable[..., Any]]] = {"request": request_hooks, "response": response_hooks}
        return httpx2.Client(event_hooks=hooks, follow_redirects=True, timeout=None)

    set_client_factory(new_client)


@functools.cache
def _library_request_hooks() -> list[Callable[..., Any]]:
    """Return the hooks of huggingface_hub's default client. They enforce offline mode and give each request an id."""
    return list(get_session().event_hooks["request"])


def _set_missing_timeouts(request: httpx2.Request) -> None:
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {step: seconds or SILENT_SECONDS for step, seconds in timeouts.items()}


def commit_of(repo: str, kind: Literal["model", "dataset"], revision: str) -> str:
    """Return the commit that a revision points to.

    The library's `repo_info` is not used, because unlike its listings and downloads it gives up at a 429 or 5xx.
    """
    validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/{kind}s/{repo}/revision/{quote(revision, safe='')}"
    reply = http_backoff("GET", url, headers=build_hf_headers(), max_retries=3)
    hf_raise_for_status(reply)
    return reply.json().get("sha") or revision
