"""Reading one config file from a Hub repo, before any weights are downloaded."""

import os
from typing import Any
from urllib.parse import quote

import httpx2

from lorapod.hub.lookups import hub_url

_TIMEOUT_SECONDS = 10


def read_repo_config(repo: str, file: str, token: str | None) -> dict[str, Any] | None:
    """Return a JSON file's keys, or None if the Hub does not give them. The download reports such a failure."""
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        return None
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        with httpx2.Client(timeout=_TIMEOUT_SECONDS, follow_redirects=True) as client:
            reply = client.request("GET", f"{hub_url()}/{repo}/resolve/main/{quote(file)}", headers=headers)
        config = reply.json() if reply.is_success else None
    except (httpx2.HTTPError, ValueError):
        return None
    return config if isinstance(config, dict) else None
