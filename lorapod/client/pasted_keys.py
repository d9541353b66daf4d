"""Reading a key from what a user has pasted, and showing a key without giving it away."""

import re
from dataclasses import dataclass

from lorapod.core.errors import JobError
from lorapod.hub.lookups import TOKENS_PAGE
from lorapod.runpod_api.http import KEYS_PAGE

# A terminal's marks around a paste, and the invisible characters that web pages add.
_INVISIBLE = re.compile(r"\x1b\[20[01]~|[\u200b-\u200f\u2060\ufeff]")
_QUOTES = re.compile(r"[\"'`\u2018\u2019\u201c\u201d]")
_ASSIGNMENT = re.compile(r"(?:(?:export|set)\s+|\$env:)?(\w+)\s*[=:]\s*(?=\S)", re.IGNORECASE)
_CTRL_V = "\x16"  # what an older Windows console types instead of pasting
_MIN_LENGTH_TO_SHOW_END = 12


@dataclass(frozen=True, kw_only=True)
class KeyKind:
    variable: str
    label: str
    prefix: str  # of the keys that the service makes today. Older keys have none
    page: str  # where a user creates one
    purpose: str
    how_to_create: str


RUNPOD_KEY = KeyKind(
    variable="RUNPOD_API_KEY",
    label="RunPod key",
    prefix="rpa_",
    page=KEYS_PAGE,
    purpose="RunPod rents out the GPU.",
    how_to_create="Sign up, add some credit, and create an API key with the permission All",
)
HUB_TOKEN = KeyKind(
    variable="HF_TOKEN",
    label="Hugging Face token",
    prefix="hf_",
    page=TOKENS_PAGE,
    purpose="Hugging Face holds the models and your LoRAs.",
    how_to_create="Sign up for free, and create a token of the type Write",
)


class KeyRefusedError(JobError):
    """A key that cannot be used. Trying again helps only with another key, or with more permissions for it."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_request", message)


def read_key(kind: KeyKind, pasted: str) -> str:
    """Return the key in pasted text, without spaces, quotes or a `NAME=` before it.

    The other service's key is refused here, so that it is never sent to the wrong service.
    """
    text = _QUOTES.sub("", _INVISIBLE.sub("", pasted)).strip()
    assignment = _ASSIGNMENT.match(text)
    variable = assignment[1].upper() if assignment else None
    if assignment:
        text = text[assignment.end() :]
    key = "".join(text.removeprefix("Bearer ").split()).rstrip(";,")

    other = HUB_TOKEN if kind is RUNPOD_KEY else RUNPOD_KEY
    if key.startswith(other.prefix) or variable == other.variable:
        raise KeyRefusedError(
            f"That is a {other.label}, not a {kind.label}. A {kind.label} starts with {kind.prefix}, and comes from "
            f"{kind.page}."
        )
    if _CTRL_V in key:
        raise KeyRefusedError("Ctrl-V does not paste in this window. Paste with a right click.")
    if not key:
        raise KeyRefusedError(f"The {kind.label} is empty. Copy it from {kind.page}.")
    if not re.fullmatch(r"[\w-]+", key, re.ASCII):
        raise KeyRefusedError(
            f"That is not a whole {kind.label}, which has only letters, digits and underscores. Copy it again, or "
            f"create a new one at {kind.page}."
        )
    return key


def masked(key: str) -> str:
    """Show only the end of a key, which is enough to tell it from another."""
    end = key[-4:] if len(key) >= _MIN_LENGTH_TO_SHOW_END else ""
    return f"****{end}"
