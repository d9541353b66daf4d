"""An item's captions as the text encoder gets them, and the warning for those that are too long for it."""

import re
from collections.abc import Iterator, Sequence

from lorapod.config.schema import ProcessConfig
from lorapod.config.trigger import caption_variants, trigger_as_placeholder, with_trigger
from lorapod.data.dataset_warnings import name_some
from lorapod.data.items import Item, ScannedDataset
from lorapod.models import Model

_TEMPLATE_TOKENS = 16  # the most that a chat template or an end token takes of an encoder's limit
# No tokenizer is at hand before the weights are, so tokens are estimated. T5 spends two on the word "a".
# On English captions and tag lists, this counts 0.9 to 1.5 times the tokens of T5's and Qwen's tokenizers.
_TOKEN = re.compile(r"[A-Za-z]{1,4}|\S|(?<=\ba) ")
_LOWEST_ESTIMATE = 0.9
_WORDS_PER_TOKEN = 0.6


def caption_room(model: Model) -> int:
    """Return the number of tokens that the encoder surely reads of a caption."""
    return model.spec.text.max_tokens - _TEMPLATE_TOKENS


def final_caption(model: Model, process: ProcessConfig, dataset: ScannedDataset, item: Item) -> str:
    """Return the caption with its trigger word, before any shuffling or dropout."""
    trigger = process.trigger_of(dataset.settings)
    return with_trigger(_caption(process, dataset, item), trigger, caption_room(model))


def trained_variants(model: Model, process: ProcessConfig, dataset: ScannedDataset, item: Item) -> list[str]:
    """Return the equally likely captions that an item is trained with."""
    trigger = process.trigger_of(dataset.settings)
    return caption_variants(_caption(process, dataset, item), trigger, dataset.settings, caption_room(model))


def class_variants(model: Model, process: ProcessConfig, dataset: ScannedDataset, item: Item) -> list[str]:
    """Return the same captions with the class word in place of the trigger word, if output preservation needs them."""
    trigger = process.trigger_of(dataset.settings)
    if not (process.train.diff_output_preservation and trigger) or item.held_out:
        return []
    template = trigger_as_placeholder(_caption(process, dataset, item), trigger)
    return caption_variants(
        template, process.train.diff_output_preservation_class, dataset.settings, caption_room(model)
    )


def long_caption_warnings(model: Model, process: ProcessConfig, datasets: Sequence[ScannedDataset]) -> Iterator[str]:
    """Warn of the captions that the text encoder may cut."""
    names = [
        item.name
        for dataset in datasets
        for item in dataset.items
        # A prompt that the encoder reads together with pictures is never cut.
        if not (item.controls and model.control_vision)
        and _may_be_cut(model, final_caption(model, process, dataset, item))
    ]
    if names:
        limit = model.spec.text.max_tokens
        words = round(limit * _WORDS_PER_TOKEN, -2)
        yield (
            f"The text encoder of {model.key} reads only the first {limit:,} tokens of a caption, which is about "
            f"{words:,.0f} words. These captions are long enough to be cut, so shorten them: {name_some(names)}."
        )


def _caption(process: ProcessConfig, dataset: ScannedDataset, item: Item) -> str:
    return "" if process.train.discards_captions else dataset.caption_of(item)


def _may_be_cut(model: Model, caption: str) -> bool:
    return len(_TOKEN.findall(caption)) > _LOWEST_ESTIMATE * caption_room(model)
