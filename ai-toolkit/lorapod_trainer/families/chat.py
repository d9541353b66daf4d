"""Captions for the text encoders that are chat models."""

import re

# Qwen's chat template before and after a user's message.
USER_OPENING = "<|im_start|>user\n"
USER_CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
# Qwen-Image and Krea 2 were trained on this exact system prompt, whose tokens are then dropped.
DESCRIBING_OPENING = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    f"spatial relationships of the objects and background:<|im_end|>\n{USER_OPENING}"
)
_CONTROL_TOKEN = re.compile(r"<(?=\|\w+\|>)")


def plain_text(caption: str) -> str:
    """Break up control tokens such as "<|image_pad|>", so that the tokenizer reads them as text."""
    return _CONTROL_TOKEN.sub("< ", caption)
