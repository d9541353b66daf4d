"""Putting the trigger word into captions, and shuffling or dropping their parts."""

import random
import re

from lorapod.config.schema import DatasetConfig

# Embeddings are made once, before training, so shuffled captions are chosen from a fixed set.
VARIANTS = 8
_PLACEHOLDER = re.compile(r"\[(?:trigger|name)\]")


def fill_trigger(text: str, trigger: str) -> str:
    """Replace each [trigger] or [name] with the trigger word."""
    return _PLACEHOLDER.sub(lambda _: trigger, text)


def trigger_as_placeholder(caption: str, trigger: str) -> str:
    """Replace the trigger word with [trigger], so that another word can take its place."""
    word = _whole_word(trigger)
    return "[trigger]".join(word.sub("[trigger]", part) for part in _PLACEHOLDER.split(caption))


def has_trigger(text: str, trigger: str) -> bool:
    """Tell whether a text has the trigger word, or its placeholder."""
    return bool(_PLACEHOLDER.search(text) or _whole_word(trigger).search(text))


def with_trigger(caption: str, trigger: str) -> str:
    """Make sure that a caption has the trigger word: at its placeholder, where it already is, or else in front."""
    filled = fill_trigger(caption, trigger)
    if not trigger or filled != caption or _whole_word(trigger).search(caption):
        return filled.strip()
    return f"{trigger} {caption}".strip()


def caption_variants(caption: str, trigger: str, dataset: DatasetConfig) -> list[str]:
    """Return equally likely forms of one caption, after shuffling and dropping its comma-separated parts."""
    if not dataset.shuffle_tokens and not dataset.token_dropout_rate:
        return [with_trigger(caption, trigger)]
    rng = random.Random(caption)
    parts = [part.strip() for part in caption.split(",") if part.strip()]
    variants = []
    for _ in range(VARIANTS):
        kept = [part for part in parts if rng.random() >= dataset.token_dropout_rate]
        if dataset.shuffle_tokens:
            rng.shuffle(kept)
        variants.append(with_trigger(", ".join(kept), trigger))
    return variants


def _whole_word(trigger: str) -> re.Pattern[str]:
    """Match the trigger only as a whole word, so that "sks" is not found in "desks"."""
    return re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.ASCII)
