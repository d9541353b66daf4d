"""Previews that suit the dataset, for whatever the request leaves open."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from lorapod.config.schema import ProcessConfig, SampleItem
from lorapod.config.trigger import with_trigger
from lorapod.core.settings import absolute
from lorapod.data import images
from lorapod.data.items import Item, ScannedDataset
from lorapod.models import Model

# With the presets' sizes and cadence, this keeps previews under a tenth of a default job's arithmetic.
PROMPTS = 2
_LONGEST_PROMPT = 2000


def fit_previews(
    model: Model, process: ProcessConfig, datasets: list[ScannedDataset], chosen: set[str], most_pixels: int
) -> dict[str, Any]:
    """New values for the `sample` section. `chosen` has the keys of it that the caller set."""
    sample = process.sample
    own = [dataset for dataset in datasets if not dataset.settings.is_reg]
    items = [replace(item, caption=dataset.caption_of(item)) for dataset in own for item in dataset.items]
    values: dict[str, Any] = {}
    if "num_frames" not in chosen:
        values["num_frames"] = max(len(item.frames) for item in items) or 1
    sized = bool(chosen & {"width", "height"})
    if not sized:
        values |= preview_size(process, sample.width / sample.height)

    if sample.samples is None and "prompts" not in chosen:
        pairs = _own_prompts(items, process.trigger_word, distinct=not model.max_controls)
    else:
        pairs = [(entry, items[index % len(items)]) for index, entry in enumerate(sample.items)]
    values["samples"] = []
    for entry, item in pairs:
        written = entry.model_dump(exclude_unset=True)
        if model.max_controls:
            width, height = item.size
            if entry.control_files:
                with contextlib.suppress(*images.ERRORS, images.TooLargeError):  # the trainer warns of it
                    width, height = images.look_at(absolute(entry.control_files[0]), most_pixels).size
            else:
                written |= {f"ctrl_img_{n}": str(control.path) for n, control in enumerate(item.controls, 1)}
            if not (sized or entry.width or entry.height):
                written |= preview_size(process, width / height)
        values["samples"].append(written)
    return values


def _own_prompts(items: list[Item], trigger: str, *, distinct: bool) -> list[tuple[SampleItem, Item]]:
    """Captions from across the dataset, as they are trained."""
    pool = list({item.caption: item for item in items if item.caption}.values()) if distinct else items
    pool = pool or items
    picks = [pool[index] for index in sorted({len(pool) * n // PROMPTS for n in range(PROMPTS)})]
    return [
        (SampleItem(prompt=with_trigger(item.caption, trigger)[:_LONGEST_PROMPT], literal=True), item) for item in picks
    ]


def preview_size(process: ProcessConfig, aspect: float) -> dict[str, int]:
    """The preset's area, or less if nothing is trained that large."""
    largest = max(max(dataset.resolution) for dataset in process.datasets)
    area = min(process.sample.width * process.sample.height, largest**2)
    sides = {"width": math.sqrt(area * aspect), "height": math.sqrt(area / aspect)}
    return {key: min(8192, max(32, round(side) // 16 * 16)) for key, side in sides.items()}
