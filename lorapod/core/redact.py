"""Keeps tokens and keys out of everything that leaves the process."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lorapod.core.settings import hf_home

MASK = "[redacted]"
_SECRET_NAME = re.compile(r"(TOKEN|KEY|KEY_ID|SECRET|PASSWORD|WEBHOOK_URL)$|^RUNPOD_SECRET_", re.IGNORECASE)
# Anything shorter is a flag such as "true", and masking it would garble ordinary text.
_SHORTEST_SECRET = 8
_TOKEN_SHAPES = r"\b(?:hf_[A-Za-z0-9]{30,}|rpa_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})"
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,512}(?=@)")
# Whatever comes before it: a link that was taken for a path has lost its "//".
_URL_QUERY = re.compile(r"(?<=\S)(\?)[\w.~%-]{1,200}=[^\s\"']+")


class Link(str):
    """A signed link that we made for the caller: a result keeps it whole, and the log still masks it."""


class Redactor:
    """Masks this worker's secrets, `extra` ones, and whatever has the shape of one."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        values = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        values += [value for value in extra if isinstance(value, str)]
        values.append(hf_token() or "")
        secrets = {value.strip() for value in values if len(value.strip()) >= _SHORTEST_SECRET}
        longest_first = sorted(secrets, key=len, reverse=True)
        self._secret = re.compile("|".join([*map(re.escape, longest_first), _TOKEN_SHAPES]))

    def finds_secret(self, text: str) -> bool:
        return self._secret.search(text) is not None

    def text(self, text: str) -> str:
        """Also replaces half surrogates, as in a file name that is not Unicode, which no JSON or log can hold."""
        text = self._secret.sub(MASK, text.encode(errors="replace").decode())
        return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, text))

    def data(self, value: Any) -> Any:
        return map_leaves(value, lambda leaf: self.text(leaf) if isinstance(leaf, str) else leaf)


def hf_token() -> str | None:
    """The token that huggingface_hub would use, without the cost of importing it."""
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token
    with contextlib.suppress(OSError, ValueError):
        return Path(os.environ.get("HF_TOKEN_PATH") or hf_home() / "token").read_text().strip() or None
    return None


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of JSON-like data with every key and scalar passed through `change`."""
    if isinstance(value, Mapping):
        return {change(key): map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change) for item in value]
    return change(value)
