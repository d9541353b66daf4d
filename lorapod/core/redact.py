"""Masking tokens and keys in everything that leaves the process."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lorapod.core.settings import hf_home
from lorapod.core.unicode import replace_invalid

MASK = "[redacted]"
_SECRET_NAME = re.compile(r"(TOKEN|KEY|KEY_ID|SECRET|PASSWORD|WEBHOOK_URL)$|^RUNPOD_SECRET_", re.IGNORECASE)
# Anything shorter is a flag such as "true", and masking it would garble ordinary text.
_MIN_SECRET_LENGTH = 8
_LONGEST_WORD = 20
_TOKEN_PATTERNS = (
    r"(?a:\b)(?:hf|rpa|rps|gh[pousr])_[A-Za-z0-9]{30,}",  # Hugging Face, RunPod's API and S3, GitHub
    r"(?:hf_[A-Za-z]{34}|rpa_[A-Z0-9]{30})[A-Za-z0-9]*",  # these are also found if they were pasted into a word
    r"(?a:\b)AKIA[A-Z0-9]{16}",  # AWS
    r"wandb_v1_[A-Za-z0-9_-]{30,}",
    r"(?<=/api/webhooks/)\d{17,20}/[A-Za-z0-9_-]{30,}",  # Discord
)
_URL = re.compile(r"://\S+")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,512}(?=@)")
# This needs no "://" before it, because a URL that was mistaken for a path has lost its "//".
_URL_QUERY = re.compile(r"(?<=\S)(\?)[\w.~%-]{1,200}=[^\s\"']+")
_QUERY_CREDENTIAL = re.compile(
    r"([?&][\w.-]{0,40}(?:token|key|key_?id|secret|password|auth|sig|signature|credential|jwt)=)[^\s\"'&]+",
    re.IGNORECASE,
)
# A link whose query only chooses the form of a download, as on Hugging Face, Civitai and Dropbox.
_PLAIN_DOWNLOAD = re.compile(r"[^?\s]+\?((download|dl|raw|type|format|size|fp)=\w{1,20}(&|$))+")
_WORDING_KEY = re.compile(r"(sample_)?prompts?|neg|default_caption|trigger_word|diff_output_preservation_class")


class SignedUrl(str):
    """A signed URL that lorapod made for the caller. A result keeps it intact, but the log still masks it."""


class Redactor:
    """A filter that masks the environment's secrets, the `extra` ones, and anything that looks like a token."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        values = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        values += [value for value in extra if isinstance(value, str)]
        values.append(hf_token() or "")
        secrets = {value.strip() for value in values if len(value.strip()) >= _MIN_SECRET_LENGTH}
        longest_first = sorted(secrets, key=len, reverse=True)  # one secret may start with another
        self._secret = re.compile("|".join([*map(re.escape, longest_first), *_TOKEN_PATTERNS]))

    def contains_secret(self, text: str) -> bool:
        return self._secret.search(text) is not None

    def text(self, text: str) -> str:
        """Mask the secrets in a text, and the login and query of every URL.

        This also replaces invalid Unicode, which a message has if it quotes a path that is not UTF-8.
        """
        return _without_login_and_query(self._secret.sub(MASK, replace_invalid(text)))

    def prose(self, text: str) -> str:
        """Mask the secrets in a text that will be used again, and change nothing else in it.

        A key that is a plain word, such as "password", stays. Otherwise a caption would depend on who reads it.
        """

        def mask_unless_word(match: re.Match[str]) -> str:
            is_word = match[0].isalpha() and match[0].islower() and len(match[0]) <= _LONGEST_WORD
            return match[0] if is_word else MASK

        return self._secret.sub(mask_unless_word, text)

    def caption(self, caption: str) -> str:
        """Mask the secrets in a caption, and the login and query of each link in it."""
        return _URL.sub(lambda url: _without_login_and_query(url[0]), self.prose(caption))

    def wording(self, text: str) -> str:
        """Mask the secrets in a prompt. Of a link in it, only the login and the values named as credentials go."""
        text = _URL_LOGIN.sub(MASK, self.prose(replace_invalid(text)))
        return _URL.sub(lambda url: _QUERY_CREDENTIAL.sub(rf"\1{MASK}", url[0]), text)

    def settings(self, value: Any, key: str = "") -> Any:
        """Return a copy of a request, or of its part under `key`, that has no secret and keeps its prompts whole."""
        if isinstance(value, Mapping):
            return {self.settings(name): self.settings(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.settings(item, key) for item in value]
        if not isinstance(value, str):
            return value
        text = self.wording(value)
        if _WORDING_KEY.fullmatch(key) or _PLAIN_DOWNLOAD.fullmatch(text):
            return text
        return _without_login_and_query(self.prose(replace_invalid(value)))

    def data(self, value: Any) -> Any:
        """Return a copy of JSON-like data with the secrets in all its strings masked."""
        return map_leaves(value, lambda leaf: self.text(leaf) if isinstance(leaf, str) else leaf)


def _without_login_and_query(text: str) -> str:
    return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, text))


def hf_token() -> str | None:
    """Return the token that huggingface_hub would use, without the cost of importing it."""
    # huggingface_hub still reads the second, older name.
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    if token:
        return token
    try:
        token_file = Path(os.environ.get("HF_TOKEN_PATH") or hf_home() / "token")
        return token_file.read_text().strip() or None
    except (OSError, ValueError):
        return None


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of JSON-like data with every key and scalar passed through `change`."""
    if isinstance(value, Mapping):
        return {change(key): map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change) for item in value]
    return change(value)
