"""Parsing JSON that a person has typed, which may have comments."""

import json
import re
from typing import Any

from lorapod.core.typed_values import Unquoted, repeated_key_error, with_types

# An unclosed string or comment matches to the end. Otherwise each later opening would scan the rest again.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*+"?)|//[^\n]*|/\*.*?\*/|(/\*.*)', re.DOTALL)
_TOKEN = re.compile(r'(?P<string>"(?:\\.|[^"\\])*+")(?P<colon>(?=\s*:))?|[{}\n]')


def parse_json(text: str, key: str = "") -> Any:
    """Parse a document, or the value of `key`. Bad syntax is a ValueError, and an unclear value a JobError."""
    text = _STRING_OR_COMMENT.sub(_without_comment, text)
    document = json.loads(text, parse_int=Unquoted, parse_float=Unquoted)
    _refuse_repeated_keys(text)
    return with_types(document, key, key)


def _without_comment(match: re.Match[str]) -> str:
    """Keep a string, and of a comment only its line breaks, so that errors name the right line."""
    return match[1] or match[2] or "\n" * match[0].count("\n")


def _refuse_repeated_keys(text: str) -> None:
    """Look through valid JSON for a key that one object has twice. The json module's hooks are told no line."""
    open_objects: list[dict[str, int]] = []  # each one's keys, with their lines
    line = 1
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            open_objects.append({})
        elif token[0] == "}":
            open_objects.pop()
        elif token["colon"] is not None:
            key = json.loads(token["string"])
            if key in open_objects[-1]:
                raise repeated_key_error(key, open_objects[-1][key], line)
            open_objects[-1][key] = line
