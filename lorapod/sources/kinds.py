"""Telling sources apart, and naming them safely."""

import re
from urllib.parse import urlsplit

_LINK = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]*)://")


def scheme_of(source: str) -> str | None:
    return match[1].lower() if (match := _LINK.match(source)) else None


def is_link(source: str) -> bool:
    return scheme_of(source) is not None


def is_stored(source: str) -> bool:
    """Whether it names a file that a client has put in the job's own store."""
    return scheme_of(source) == "store"


def label(source: str) -> str:
    """For messages. A link's login, query and folders can each hold its signature."""
    if scheme_of(source) in (None, "s3", "hf", "store"):
        return source.partition("?")[0] if is_link(source) else source
    try:
        return f"the link to {urlsplit(source.strip()).hostname}"
    except ValueError:
        return "the link"
