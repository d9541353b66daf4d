"""Captions for the text encoders that are chat models."""

import re

_CONTROL_TOKEN = re.compile(r"<(?=\|\w+\|>)")


def plain_text(caption: str) -> str:
    """Break up control tokens such as "<|image_pad|>", so that the tokenizer reads them as text."""
    return _CONTROL_TOKEN.sub("< ", caption)
