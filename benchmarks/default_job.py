"""A model's default job on 30 photos, as the planner sees it and as batches of random values."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from benchmarks import full_size
from lorapod.data.default_samples import PROMPTS, preview_size
from lorapod.models import Model
from lorapod.models.blocks import architecture_of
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
    """The photos are shared equally among these sizes. An edit model gets one control for each."""
    process = full_size.preset_process(model)
    # The training adapter is a file. It is merged into the weights, so a step does not depend on it.
    process = process.model_copy(update={"model": process.model.model_copy(update={"assistant_lora_path": None})})
    count = PHOTO_COUNT // len(photos)

    def bucket(size: Size, photo: Size) -> Bucket:
        return bucket_of(model, process, size, 1, [photo] * min(1, model.max_controls), _LONGEST_CAPTION)

    buckets = [
        replace(bucket(bucket_size(photo, side, model.side_multiple), photo), distinct=count, count=count)
        for side, photo in itertools.product(process.datasets[0].resolution, photos)
    ]
    size = preview_size(process, photos[0][0] / photos[0][1])
    passes = process.sample.sample_steps * (1 if model.family == "flux" else 2)
    preview = replace(bucket((size["width"], size["height"]), photos[0]), count=passes)
    return Workload(
        model=model,
        process=process,
        architecture=architecture_of(model.family, model.stock_config),
        buckets=buckets,
        previews=[preview] * PROMPTS,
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
