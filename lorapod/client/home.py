"""Reading the .env files, and saving settings in the one that is lorapod's own."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dotenv import dotenv_values, set_key, unset_key
from dotenv.parser import parse_stream

from lorapod.core import consent
from lorapod.core.errors import JobError
from lorapod.core.settings import home_folder
from lorapod.core.typed_values import has_curly_quotes, has_eaten_backslash


def read_env_files() -> None:
    """Set the variables that are unset or empty from ./.env, and then from the .env file in LORAPOD_HOME.

    Only the second file is lorapod's own. A key for W&B or Discord in it asks for that service.
    """
    _set_missing(parse_env_file(Path(".env")))
    own_values = parse_env_file(own_env_file())
    _set_missing(own_values)
    for service in consent.SERVICES:
        if (own_values.get(service.key_variable) or "").strip():
            for name in service.variables:  # The consent is for this file's account, and not for one in the shell.
                os.environ.pop(name, None)
            _set_missing(own_values)
            service.ask_for_every_job()


def own_env_file() -> Path:
    return home_folder() / ".env"


def prepare_own_env_file() -> None:
    """Create lorapod's own .env file if there is none, and make it private. Raise if it cannot be written."""
    path = own_env_file()
    with _explaining_write_errors(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.chmod(0o600)


def save_setting(name: str, value: str | None) -> None:
    """Set a variable in lorapod's own .env file, or remove it if `value` is None. The other lines stay.

    python-dotenv writes a private file beside it, and renames that.
    """
    prepare_own_env_file()
    path = own_env_file().resolve()  # a link to the file stays a link
    with _explaining_write_errors(path):
        if value is None:
            unset_key(path, name)
        else:
            set_key(path, name, value)
    if parse_env_file(path).get(name) != value:
        raise JobError(
            "invalid_request", f"{name} cannot be saved, because a line in {path} has an unclosed quote. Fix that line."
        )


@contextlib.contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            "invalid_request",
            f"{path} cannot be written ({error.strerror}). Fix that, or set LORAPOD_HOME to another folder.",
        ) from None


def _set_missing(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        is_variable_name = name.isascii() and name.isidentifier()
        if value and is_variable_name and not os.environ.get(name):
            # Going through bytes lets a value beyond ASCII into the environment in any locale.
            os.environ[name] = os.fsdecode(value.strip().encode())


def parse_env_file(path: Path) -> dict[str, str | None]:
    """Read a UTF-8 file, with or without a BOM. No other encoding is guessed, since the file holds keys."""
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return {}
    not_utf8 = JobError(
        "invalid_request",
        f"{path} is not UTF-8 text. Save it as plain text in UTF-8, with one NAME=value on each line. In Windows "
        "PowerShell, > writes UTF-16, so use a text editor.",
    )
    try:
        values = dotenv_values(path, encoding="utf-8-sig", interpolate=False)
    except UnicodeDecodeError:
        raise not_utf8 from None
    except OSError:
        raise JobError(
            "invalid_request",
            f"{path} cannot be read. Check its permissions. It must be plain text, with one NAME=value on each line.",
        ) from None
    # UTF-16 without a BOM, and some binary files, decode as UTF-8 with control characters in them.
    if any(not name.isprintable() or "\0" in (value or "") for name, value in values.items()):
        raise not_utf8
    _refuse_unclear_settings(path)
    return values


def _refuse_unclear_settings(path: Path) -> None:
    """Check the LORAPOD_ variables. The file's other lines may be another program's."""
    earlier: dict[str, str] = {}
    with path.open(encoding="utf-8-sig") as file:
        for name, value, (source, first_line), _ in parse_stream(file):
            if not (name and name.startswith("LORAPOD_") and value):
                continue
            if earlier.setdefault(name, value) != value:
                problem = "is given twice, with different values. Remove one"
            elif has_curly_quotes(value):
                problem = "is in curly quotes. Remove them"
            elif re.search(r'=\s*"([A-Za-z]:|\.{1,2})\\', source) and has_eaten_backslash(value):
                problem = "is a Windows path in double quotes, where \\t or \\n has another meaning. Remove the quotes"
            else:
                continue
            line = first_line + source.partition(name)[0].count("\n")
            raise JobError("invalid_request", f"In {path}, {name} on line {line} {problem}.")
