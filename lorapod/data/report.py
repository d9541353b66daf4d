"""The dataset report of `inspect`, and of `train`'s result."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import Advice, param_with_flag
from lorapod.data.captions.trained_captions import long_caption_warnings
from lorapod.data.dataset_warnings import name_some
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.walk import plain_name
from lorapod.models import Model

MOST_ITEMS = 1000
_MOST_BUCKETS = 100
_MOST_SKIPPED_IN_SUMMARY = 50
_CAPTION_CHARACTERS = 2_000_000  # for all items together, to keep a result under RunPod's limit


def dataset_report(
    model: Model, process: ProcessConfig, datasets: list[ScannedDataset], *, items: bool, will_caption: bool = False
) -> dict[str, Any]:
    every = [(dataset, item) for dataset in datasets for item in dataset.items]
    buckets = collections.Counter(
        (*size, len(item.frames) or 1) for dataset, item in every for size in dataset.buckets_of(item, model)
    )
    warnings = [warning for dataset in datasets for warning in dataset.warnings]
    if not will_caption:
        warnings += _missing_caption_warnings(process, datasets)
    warnings += long_caption_warnings(model, process, datasets)
    skipped = (entry for dataset in datasets for entry in dataset.skipped)
    longest = _CAPTION_CHARACTERS // min(len(every), MOST_ITEMS)
    report: dict[str, Any] = {
        "count": len(every),
        "held_out": [item.name for _, item in every if item.held_out][:MOST_ITEMS],
    }
    most_skipped = _MOST_SKIPPED_IN_SUMMARY
    if items:
        entries = (
            _entry(dataset, item, longest) | {"dataset": index, "trigger_word": process.trigger_of(dataset.settings)}
            for index, dataset in enumerate(datasets)
            for item in dataset.items
        )
        report["items"] = list(itertools.islice(entries, MOST_ITEMS))
        most_skipped = MOST_ITEMS
    report["skipped"] = list(itertools.islice(skipped, most_skipped))
    report["buckets"] = [
        {"width": width, "height": height, "frames": frames, "count": count}
        for (width, height, frames), count in buckets.most_common(_MOST_BUCKETS)
    ]
    report["warnings"] = warnings
    return report


def _missing_caption_warnings(process: ProcessConfig, datasets: list[ScannedDataset]) -> Iterator[str]:
    names_by_prompt = collections.defaultdict(list)
    for dataset in datasets:
        prompt = "the trigger word alone" if process.trigger_of(dataset.settings) else "an empty prompt"
        for item in dataset.items:
            if not (dataset.caption_of(item) or dataset.settings.is_reg):
                names_by_prompt[prompt].append(item.name)
    fix = str(Advice.WRITE_CAPTIONS)
    if any(dataset.has_pairs for dataset in datasets):
        fix = f"set {param_with_flag('default_caption')} to one instruction for all of them"
    for prompt, names in names_by_prompt.items():
        yield f"Items with no caption are trained on {prompt}: {name_some(names)}. Add captions, or {fix}."


def _entry(dataset: ScannedDataset, item: Item, longest_caption: int) -> dict[str, Any]:
    return {
        "file": item.name,
        "kind": "video" if item.frames else "image",
        "width": item.size[0],
        "height": item.size[1],
        "frames": len(item.frames) or 1,
        "seconds": [round(item.start, 2), round(item.end, 2)] if item.frames else None,
        "caption": dataset.caption_of(item)[:longest_caption],
        "controls": [control.path.name for control in item.controls],
        "control_files": [control.name for control in item.controls],
        "mask": item.mask and ("alpha" if item.mask == item.path else plain_name(item.mask.name)),
        "repeats": item.repeats * dataset.settings.num_repeats,
        "is_reg": dataset.settings.is_reg,
        "notes": list(dataset.notes.get(item.name, ())),
    }
