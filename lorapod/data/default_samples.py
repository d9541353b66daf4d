"""Default preview prompts and sizes, chosen from the dataset when the request does not set them."""

import collections
import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any

from lorapod.config.distilled import previewed_distilled
from lorapod.config.schema import ProcessConfig, SampleItem
from lorapod.config.trigger import with_trigger
from lorapod.core.settings import absolute_path
from lorapod.data.captions.trained_captions import caption_room
from lorapod.data.items import Item, ScannedDataset, is_scorable
from lorapod.data.media import images, start_picture
from lorapod.models import Model

# With the presets' sizes and cadence, this keeps previews under a tenth of a default job's arithmetic.
PROMPTS = 2
# One more preview shows what the LoRA does to other subjects. It has the kinds that LoRAs most often leak into. It is
# small and has few steps, because scoring as a whole may add only 2% to a job.
DRIFT_PROMPT = "a man walks a dog past a blue house"
_DRIFT_SIDE = 384
_DRIFT_PASSES = 8  # through the transformer
_MOST_CONCEPTS = 4  # With several trigger words, each gets one prompt.
_LONGEST_PROMPT = 2000
_MIN_SIDE = 32
_MAX_SIDE = 8192
_SIDE_STEP = 16


def fit_previews(
    model: Model,
    process: ProcessConfig,
    datasets: list[ScannedDataset],
    chosen: set[str],
    most_pixels: int,
    *,
    is_scored: bool = False,
) -> dict[str, Any]:
    """Return new values for the `sample` section. `chosen` has those of its keys that the caller set."""
    sample = process.sample
    subjects = [dataset for dataset in datasets if not dataset.settings.is_reg]
    items_by_trigger: dict[str, list[Item]] = collections.defaultdict(list)
    for dataset in subjects:
        captioned = [replace(item, caption=dataset.caption_of(item)) for item in dataset.items]
        items_by_trigger[process.trigger_of(dataset.settings)] += captioned
    items = [item for concept in items_by_trigger.values() for item in concept]
    values: dict[str, Any] = {}
    if "num_frames" not in chosen:
        values["num_frames"] = max(len(item.frames) for item in items) or 1
    if model.starts_from_picture:  # A preview starts from the first frame of its item's file.
        items = [item for item in items if item.frames[:1] == (0,)] or items
    has_size = bool(chosen & {"width", "height"})
    if not has_size:
        values |= preview_size(process, sample.width / sample.height)

    # Each prompt is paired with an item, whose controls or first frame it takes unless it has its own ctrl_img.
    uses_captions = sample.samples is None and "prompts" not in chosen
    if uses_captions:
        differ_by_picture = model.starts_from_picture or any(dataset.has_pairs for dataset in subjects)
        count = PROMPTS if len(items_by_trigger) == 1 else 1
        pairs = [
            pair
            for trigger, concept in itertools.islice(items_by_trigger.items(), _MOST_CONCEPTS)
            for pair in _prompts_from_captions(
                concept, trigger, count, caption_room(model), distinct=not differ_by_picture
            )
        ]
    else:
        pairs = [(entry, items[index % len(items)]) for index, entry in enumerate(sample.items)]
    values["samples"] = []
    for entry, item in pairs:
        written = entry.model_dump(exclude_unset=True)
        if model.starts_from_picture or item.controls or (model.max_controls and entry.control_files):
            if not entry.control_files:
                paths = [item.path] if model.starts_from_picture else [control.path for control in item.controls]
                written |= {f"ctrl_img_{number}": str(path) for number, path in enumerate(paths, 1)}
            if not (has_size or entry.width or entry.height):
                written |= preview_size(process, _input_aspect(entry, item, most_pixels))
        values["samples"].append(written)
    has_only_stills = values.get("num_frames", sample.num_frames) == 1 or model.kind != "video"
    if is_scored and uses_captions and has_only_stills and is_scorable(datasets):
        values["samples"].append(drift_preview(model, process))
    return values


def drift_preview(model: Model, process: ProcessConfig) -> dict[str, Any]:
    """Return the default preview that does not ask for the subject, as an entry of `sample.samples`."""
    side = min(_DRIFT_SIDE, preview_size(process, 1)["width"])
    is_guided = model.uses_cfg and process.sample.guidance_scale > 1 and not previewed_distilled(model, process)
    steps = min(_DRIFT_PASSES // (2 if is_guided else 1), process.sample.sample_steps)
    return {"prompt": DRIFT_PROMPT, "subject": False, "width": side, "height": side, "sample_steps": steps}


def preview_size(process: ProcessConfig, aspect: float) -> dict[str, int]:
    """Return a width and a height with the preset's area, or less if nothing is trained that large.

    `previews_of` rounds them down further if the model needs that.
    """
    largest = max(max(dataset.resolution) for dataset in process.datasets)
    area = min(process.sample.width * process.sample.height, largest**2)
    return {"width": _round_side(math.sqrt(area * aspect)), "height": _round_side(math.sqrt(area / aspect))}


def _round_side(side: float) -> int:
    return min(_MAX_SIDE, max(_MIN_SIDE, round(side) // _SIDE_STEP * _SIDE_STEP))


def _input_aspect(entry: SampleItem, item: Item, most_pixels: int) -> float:
    """Return the aspect of the prompt's own first control, or else that of the item."""
    width, height = item.size
    if entry.control_files:
        with contextlib.suppress(*images.ERRORS, images.TooLargeError):  # the trainer warns of it
            width, height = start_picture.probe_size(absolute_path(entry.control_files[0]), most_pixels)
    return width / height


def _prompts_from_captions(
    items: list[Item], trigger: str, count: int, room: int, *, distinct: bool
) -> list[tuple[SampleItem, Item]]:
    """Choose `count` captions from across the items, as they are trained. With `distinct`, no two are the same."""
    candidates = items
    if distinct:
        by_caption = {item.caption: item for item in items if item.caption}
        candidates = list(by_caption.values()) or items
    pairs = []
    for index in sorted({len(candidates) * number // count for number in range(count)}):
        item = candidates[index]
        prompt = with_trigger(item.caption, trigger, min(room, _LONGEST_PROMPT))[:_LONGEST_PROMPT]
        pairs.append((SampleItem(prompt=prompt, literal=True), item))
    return pairs
