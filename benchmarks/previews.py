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
from lorapod.models.architecture import Architecture
from lorapod.models.sizes import Size, bucket_size
from lorapod.planning.workload import Bucket, bucket_of

_TRACED = 3  # for the first of a family's `depth_keys`


def _flops(run: Callable[[], object]) -> int:
    with Trace().counting() as counts:
        run()
    return counts.flops


def _linear_work(architecture: Architecture, bucket: Bucket) -> int:
    return sum(layer.size * bucket.rows(layer.stream) for _, block in architecture.blocks for layer in block.layers)


def preview_share(model: Model, frames: int = 1) -> float:
    """Return the previews' floating-point operations, as a share of the training steps'."""
    process = full_size.preset_process(model)
    family = full_size.family_on(model, process)
    sample = process.sample
    frames = max(frames, process.datasets[0].num_frames)
    expert = model.experts[0]
    # FLUX has twice as many blocks of its second kind as of its first.
    config = model.stock_config | {key: _TRACED * number for number, key in enumerate(family.depth_keys, 1)}
    traced = model.spec.architecture(config)
    stepper = full_size.stepper_for(family, process, full_size.plain_plan(len(traced.blocks)), config)

    def bucket_at(size: Size) -> Bucket:
        return bucket_of(model, process, size, frames, [(4000, 3000)] * model.needs_controls, "x" * 112)

    def scale(bucket: Bucket) -> float:
        return _linear_work(model.spec.architecture(model.stock_config), bucket) / _linear_work(traced, bucket)

    def step(resolution: int) -> float:
        bucket = bucket_at(bucket_size((4000, 3000), resolution, model.side_multiple))
        batch = full_size.random_batch(stepper, expert, bucket)
        return scale(bucket) * _flops(lambda: stepper.step([batch]))

    training = process.train.steps * statistics.fmean(map(step, process.datasets[0].resolution))
    size = preview_size(process, sample.width / sample.height)
    preview = bucket_at((size["width"], size["height"]))
    batch = full_size.random_batch(stepper, expert, preview)
    with torch.no_grad():
        forward = scale(preview) * _flops(lambda: stepper.loss(batch))
        decode = _flops(lambda: family.decode_latents(full_size.random_vae(family), batch.latents))
    passes = sample.sample_steps * (2 if model.uses_cfg and sample.guidance_scale > 1 else 1)
    if model.distilled:
        passes = model.distilled.steps
    rounds = len({0, *range(0, process.train.steps, sample.sample_every), process.train.steps})
    return rounds * PROMPTS * (passes * forward + decode) / training


if __name__ == "__main__":
    for model in MODELS.values():
        clips = f" (81-frame clips: {preview_share(model, 81):.1%})" if model.kind == "video" else ""
        print(f"{model.key}: {preview_share(model):.1%}{clips}")
