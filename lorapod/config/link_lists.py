"""A dataset that is given as a list of links.

A job file's dataset has one source, so a short address stands for the list there. It holds no link, and stays the same
when the links are signed again.
"""

import hashlib
import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, TypeAdapter

from lorapod.core.urls import scheme_of, without_signature
from lorapod.core.validation import PathText


def _check_web_link(link: str) -> str:
    if scheme_of(link) not in ("http", "https"):
        raise ValueError("must be an http(s):// link")
    return link


_Links = Annotated[list[Annotated[PathText, AfterValidator(_check_web_link)]], Field(min_length=1, max_length=10_000)]
_LINKS: TypeAdapter[list[str]] = TypeAdapter(_Links)
_SOURCE: TypeAdapter[str] = TypeAdapter(PathText)


def _parse(value: Any) -> str | list[str]:
    """Check the value as only one of the two types. A union would report every mistake once for each."""
    if isinstance(value, list):
        return _LINKS.validate_python(value)
    return _SOURCE.validate_python(value)


SourceOrLinks = Annotated[str | list[str], PlainValidator(_parse, json_schema_input_type=PathText | _Links)]


def as_source(value: str | list[str]) -> str:
    """Return the address that stands for a list of links. Any other source is returned as it is."""
    if isinstance(value, str):
        return value
    unsigned = json.dumps([without_signature(link) for link in value])
    return f"links://{hashlib.sha256(unsigned.encode()).hexdigest()}"
