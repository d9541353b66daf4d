"""The `lorapod generate` command that a message offers for pasting."""

import re
import shlex
import sys
from collections.abc import Sequence

from lorapod.models import MODELS

_PLAIN = re.compile(r"[\w./:-]+", re.ASCII)
# cmd and PowerShell have no common way to escape these inside double quotes.
_UNSAFE_ON_WINDOWS = re.compile(r'["$`%!\\\u201c-\u201e]')


def example_prompt(trigger_word: str | None) -> str:
    return f"{trigger_word or 'your subject'} on a beach"


def needs_a_picture(model_key: str) -> bool:
    """Tell whether a model generates nothing without --control."""
    model = MODELS.get(model_key)
    return bool(model and (model.needs_controls or model.starts_from_picture))


def generate_command(loras: Sequence[str], prompts: Sequence[str], flags: Sequence[str] = ()) -> str:
    words = list(loras)
    for prompt in prompts:
        words += ["--prompt", prompt]
    return " ".join(["lorapod generate", *map(_quote, [*words, *flags])])


def _quote(word: str) -> str:
    word = " ".join(word.splitlines())
    if _PLAIN.fullmatch(word):
        return word
    if sys.platform == "win32":
        return '"' + _UNSAFE_ON_WINDOWS.sub(lambda match: "/" if match[0] == "\\" else "", word) + '"'
    return shlex.quote(word)
