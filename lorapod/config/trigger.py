"""Putting the trigger word into captions, and shuffling or dropping their parts."""

import math
import random
import re
import unicodedata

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


def with_trigger(caption: str, trigger: str, max_tokens: float = math.inf) -> str:
    """Make sure that a caption has the trigger word: at its placeholder, where it already is, or else in front.

    It is also put in front if it comes so late that an encoder which reads `max_tokens` might cut it off.
    """
    caption, trigger = (unicodedata.normalize("NFC", text) for text in (caption, trigger))  # é has two spellings
    filled = fill_trigger(caption, trigger).strip()
    if not trigger:
        return filled
    matches = filter(None, (_PLACEHOLDER.search(caption), _whole_word(trigger).search(caption)))
    start = min((match.start() for match in matches), default=None)
    # A token has at least one byte.
    if start == 0 or (start and len((caption[:start] + trigger).encode()) <= max_tokens):
        return filled
    return f"{trigger} {filled}".strip()


def caption_variants(caption: str, trigger: str, dataset: DatasetConfig, max_tokens: float = math.inf) -> list[str]:
    """Return equally likely forms of one caption, after shuffling and dropping its comma-separated parts."""
    if not dataset.shuffle_tokens and not dataset.token_dropout_rate:
        return [with_trigger(caption, trigger, max_tokens)]
    rng = random.Random(caption)
    parts = [part.strip() for part in caption.split(",") if part.strip()]
    fixed = parts[: dataset.keep_tokens]
    variants = []
    for _ in range(VARIANTS):
        kept = [part for part in parts[len(fixed) :] if rng.random() >= dataset.token_dropout_rate]
        if dataset.shuffle_tokens:
            rng.shuffle(kept)
        variants.append(with_trigger(", ".join(fixed + kept), trigger, max_tokens))
    return variants


def _whole_word(trigger: str) -> re.Pattern[str]:
    """Match the trigger only as a whole word, so that "sks" is not found in "desks"."""
    return re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.ASCII)
