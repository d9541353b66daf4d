"""How long huggingface_hub waits and how often it tries again, where its own ways would lose a job."""

import functools
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import quote

from huggingface_hub import constants, hf_raise_for_status, set_client_factory
from huggingface_hub.utils import build_hf_headers, http_backoff, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils._http import default_client_factory

SILENT_SECONDS = 90


@functools.cache
def limit_waits(on_reply: Callable[[Any], None] | None = None) -> None:
    """The library waits for ever on a silent server, and its listings override a client's own limit. After a failed
    connection it makes a new client, so the hooks go into its factory."""

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or SILENT_SECONDS for step, seconds in limits.items()}

    def new_client() -> Any:
        client = default_client_factory()
        client.event_hooks["request"].append(limit)
        client.event_hooks["response"] += filter(None, [on_reply])
        return client

    set_client_factory(new_client)


def commit_of(repo: str, kind: Literal["model", "dataset"], revision: str) -> str:
    """The library's `repo_info` gives up at the first 429 or 5xx, where its listings and downloads try again."""
    validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/{kind}s/{repo}/revision/{quote(revision, safe='')}"
    reply = http_backoff("GET", url, headers=build_hf_headers(), max_retries=3)
    hf_raise_for_status(reply)
    return reply.json().get("sha") or revision
