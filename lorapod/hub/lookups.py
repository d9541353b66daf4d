"""Checks of what the user's Hugging Face token may do. They use plain HTTP, as huggingface_hub is slow to import."""

import os
from dataclasses import dataclass

import httpx2

from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token

TOKENS_PAGE = "https://huggingface.co/settings/tokens"


@dataclass(frozen=True)
class HubAccount:
    name: str
    may_write: bool


def hub_url() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def authorization() -> dict[str, str]:
    """Return the header that carries the user's token, or no header if there is no token."""
    token = (hf_token() or "").strip()
    return {"Authorization": f"Bearer {token}"} if token else {}


def account() -> HubAccount | None:
    """Return the account behind the token, or None if there is no token or the Hub does not know it."""
    if not authorization():
        return None
    reply = _request("GET", "api/whoami-v2")
    if not reply.is_success:
        return None
    try:
        user = reply.json()
    except ValueError:
        raise JobError(
            "store", "Another page answered in place of the Hugging Face Hub. Sign in to this network, and try again."
        ) from None
    token = user.get("auth", {}).get("accessToken", {})
    scopes = token.get("fineGrained", {}).get("scoped", [])
    own_scopes = [scope for scope in scopes if scope["entity"].get("name") == user["name"]]
    may_write = token.get("role") == "write" or any("repo.write" in scope["permissions"] for scope in own_scopes)
    return HubAccount(user["name"], may_write)


def may_download(repo: str) -> bool:
    """Return whether the token may download a model. It asks for a file, as even a gated repo lists its files."""
    reply = _request("HEAD", f"{repo}/resolve/main/model_index.json")
    # A modular pipeline's repo lacks this file, which the Hub says only to those who have access.
    return reply.status_code < 400 or reply.headers.get("X-Error-Code") == "EntryNotFound"


def can_see(repo: str) -> bool:
    return _request("GET", f"api/models/{repo}").status_code < 400


def _request(method: str, path: str) -> httpx2.Response:
    """Return the Hub's reply, which may be a refusal. Raise if the Hub is busy or cannot be reached."""
    try:
        with httpx2.Client(timeout=15) as client:
            reply = client.request(method, f"{hub_url()}/{path}", headers=authorization())
        if reply.status_code != 429 and reply.status_code < 500:
            return reply
        cause = f"HTTP {reply.status_code}"
    except (httpx2.HTTPError, ValueError) as error:
        cause = type(error).__name__
    raise JobError("store", f"The Hugging Face Hub did not answer ({cause}). Check the network, and try again.")
