"""What the user's Hugging Face token may do."""

import os
from dataclasses import dataclass

import httpx2

from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token

TOKENS_PAGE = "https://huggingface.co/settings/tokens"


@dataclass(frozen=True)
class Account:
    name: str
    may_write: bool


def hub_url() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def authorization() -> dict[str, str]:
    token = (hf_token() or "").strip()
    return {"Authorization": f"Bearer {token}"} if token else {}


def account() -> Account | None:
    """None with no token, or one that the Hub does not know."""
    if not authorization() or not (reply := _ask("GET", "api/whoami-v2")).is_success:
        return None
    user = reply.json()
    token = user.get("auth", {}).get("accessToken", {})
    own = [s for s in token.get("fineGrained", {}).get("scoped", []) if s["entity"].get("name") == user["name"]]
    return Account(user["name"], token.get("role") == "write" or any("repo.write" in s["permissions"] for s in own))


def may_download(repo: str) -> bool:
    """A gated repo shows its list of files to anyone, so this asks for one of them."""
    return _ask("HEAD", f"{repo}/resolve/main/model_index.json").status_code < 400


def can_see(repo: str) -> bool:
    return _ask("GET", f"api/models/{repo}").status_code < 400


def _ask(method: str, path: str) -> httpx2.Response:
    try:
        with httpx2.Client(timeout=15) as client:
            reply = client.request(method, f"{hub_url()}/{path}", headers=authorization())
        if reply.status_code != 429 and reply.status_code < 500:
            return reply
        cause = f"HTTP {reply.status_code}"
    except (httpx2.HTTPError, ValueError) as error:
        cause = type(error).__name__
    raise JobError("store", f"The Hugging Face Hub did not answer ({cause}): check the network, and try again.")
