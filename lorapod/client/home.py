"""The folder in which a client remembers its jobs, and the .env files."""

import io
import os
from pathlib import Path

from dotenv import dotenv_values

from lorapod.core.encodings import decode_text
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute


def home_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return absolute(os.environ.get("LORAPOD_HOME") or Path(state, "lorapod"))


def read_env_files() -> None:
    """The environment comes first, then ./.env, then the one in LORAPOD_HOME."""
    _read(Path(".env"))
    _read(home_folder() / ".env")


def _read(path: Path) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return
    try:
        text = decode_text(path.read_bytes(), compose=False)[0]
    except (OSError, ValueError):
        raise JobError(
            "invalid_request", f"{path} cannot be read: save it as plain text, a NAME=value a line."
        ) from None
    for name, value in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
        if value and name.isascii() and name.isidentifier() and "\0" not in value and not os.environ.get(name):
            os.environ[name] = os.fsdecode(value.strip().encode())  # whatever the locale
