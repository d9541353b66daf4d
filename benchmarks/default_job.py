"""A model's default job on 30 photos, as the planner sees it and as batches of random values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from benchmarks import full_size
from lorapod.data.default_samples import PROMPTS, preview_size
from lorapod.models import Model
from lorapod.models.sizes import Size, bucket_size
from lorapod.planning.workload import Bucket, Workload, bucket_of
from lorapod_trainer.batch import Batch
from lorapod_trainer.train.step import Stepper

PHOTO_COUNT = 30
PHOTOS: dict[str, list[Size]] = {
    "4:3": [(4032, 3024), (3024, 4032)],
    "square": [(3024, 3024)],
    "mixed": [(4032, 3024), (3024, 4032), (3024, 3024)],
}
_LONGEST_CAPTION = "x" * 240


def workload(model: Model, photos: Sequence[Size]) -> Workload:
    """Describe the default job on equally many photos of each size. An edit model gets one control for each."""
    return synthetic_workload(
        model,
        photos,
        items_per_bucket=PHOTO_COUNT // len(photos),
        controls=int(model.needs_controls),
        preview_aspect=photos[0][0] / photos[0][1],
        preview_passes=2 if model.uses_cfg and full_size.preset_process(model).sample.guidance_scale > 1 else 1,
    )


def synthetic_workload(
    model: Model,
    photos: Sequence[Size],
    *,
    controls: int,
    items_per_bucket: int = 1,
    frames: int = 1,
    preview_aspect: float | None = None,
    preview_passes: int = 1,
    sections: Mapping[str, Mapping[str, Any]] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Workload:
    """Describe the model's preset, changed by `sections`, on photos of these sizes.

    `config` is the transformer's, and defaults to the stock one. `preview_passes` are for each sampling step.
    """
    sections = dict(sections or {})
    sections["datasets"] = {**sections.get("datasets", {}), "control_path": ["before"] * controls}
    process = full_size.preset_process(model, **sections)
    # The training adapter is a file. It is merged into the weights, so a step does not depend on it.
    process = process.model_copy(update={"model": process.model.model_copy(update={"assistant_lora_path": None})})

    frames = frames if frames > 1 else process.datasets[0].num_frames  # some models cannot train on stills

    def bucket(size: Size, photo: Size) -> Bucket:
        return bucket_of(model, process, size, frames, [photo] * controls, _LONGEST_CAPTION)

    buckets = []
    for resolution, photo in itertools.product(process.datasets[0].resolution, photos):
        size = bucket_size(photo, resolution, model.side_multiple)
        buckets.append(replace(bucket(size, photo), distinct=items_per_bucket, count=items_per_bucket))
    sides = preview_size(process, preview_aspect or process.sample.width / process.sample.height)
    preview = bucket((sides["width"], sides["height"]), photos[0])
    passes = model.distilled.steps if model.distilled else process.sample.sample_steps * preview_passes
    return Workload(
        model=model,
        process=process,
        architecture=model.spec.architecture(config or model.stock_config),
        buckets=buckets,
        previews=[replace(preview, count=passes)] * PROMPTS,
        steps_left=process.train.steps,
    )


def batches(stepper: Stepper, job: Workload, bucket: Bucket) -> list[Batch]:
    """Make a batch for each photo of the bucket, in pinned memory as a job's are.

    The experts take turns. Where the text is as long as its caption, no two lengths are equal.
    """
    made = []
    for number, expert in zip(range(bucket.distinct), itertools.cycle(job.trained), strict=False):
        shorter = 3 * number if job.has_ragged_text else 0
        batch = full_size.random_batch(stepper, expert, replace(bucket, text_tokens=bucket.text_tokens - shorter))
        made.append(batch.map(Tensor.cpu).map(Tensor.pin_memory))
    return made
