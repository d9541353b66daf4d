"""Count the arithmetic that previews add to each model's default job: `python -m benchmarks.previews`.

The model runs on the meta device at full width. Blocks repeat, so a few are traced and the count is scaled
to the real depth. Steps are counted without checkpointing, which makes the share as large as it can be.
"""

import statistics
from collections.abc import Callable

import torch

from benchmarks import full_size
from benchmarks.tracing import Trace
from lorapod.data.default_samples import PROMPTS, preview_size
from lorapod.models import MODELS, Model
from lorapod.models.sizes import Size, bucket_size
from lorapod.planning.workload import bucket_of
from lorapod_trainer.batch import Batch

_TRACED = 3  # blocks of the first kind


def _flops(run: Callable[[], object]) -> int:
    with Trace().counting() as counts:
        run()
    return counts.flops


def preview_share(model: Model, frames: int = 1) -> float:
    """Return the previews' floating-point operations, as a share of the training steps'."""
    process = full_size.preset_process(model)
    family = full_size.family_on(model, process)
    sample = process.sample
    expert = model.experts[0]
    # FLUX has twice as many blocks of its second kind as of its first.
    config = model.stock_config | {key: _TRACED * number for number, key in enumerate(family.depth_keys, 1)}
    traced = len(model.spec.architecture(config).blocks)
    scale = len(model.spec.architecture(model.stock_config).blocks) / traced
    stepper = full_size.stepper_for(family, process, full_size.plain_plan(traced), config)

    def batch_of(size: Size) -> Batch:
        bucket = bucket_of(model, process, size, frames, [(4000, 3000)] * min(1, model.max_controls), "x" * 112)
        return full_size.random_batch(stepper, expert, bucket)

    def step(resolution: int) -> int:
        batch = batch_of(bucket_size((4000, 3000), resolution, model.side_multiple))
        return _flops(lambda: stepper.step([batch]))

    training = process.train.steps * scale * statistics.fmean(map(step, process.datasets[0].resolution))
    size = preview_size(process, sample.width / sample.height)
    batch = batch_of((size["width"], size["height"]))
    with torch.no_grad():
        forward = scale * _flops(lambda: stepper.loss(batch))
        decode = _flops(lambda: family.decode_latents(full_size.random_vae(family), batch.latents))
    passes = sample.sample_steps * (2 if model.uses_cfg else 1)
    if model.distilled:
        passes = model.distilled.steps
    rounds = len({0, *range(0, process.train.steps, sample.sample_every), process.train.steps})
    return rounds * PROMPTS * (passes * forward + decode) / training


if __name__ == "__main__":
    for model in MODELS.values():
        clips = f" (81-frame clips: {preview_share(model, 81):.1%})" if model.kind == "video" else ""
        print(f"{model.key}: {preview_share(model):.1%}{clips}")
