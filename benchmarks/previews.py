"""The previews' share of a default job's arithmetic: `python -m benchmarks.previews`.

Counted on the meta device at full width. Blocks repeat, so a few are traced and the count is scaled to the
real depth. Steps are counted without checkpointing, which makes the share as large as it can be.
"""

import statistics
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import full_size
from lorapod.data.buckets import bucket_size
from lorapod.jobfile.previews import PROMPTS, preview_size
from lorapod.models import MODELS, Model
from lorapod_trainer.step import Stepper

_DEPTHS = {"flux": 19, "wan": 40, "qwen": 60}
_TRACED = 3


def _flops(run: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def preview_share(model: Model, frames: int = 1) -> float:
    process = full_size.preset_process(model, gradient_checkpointing=False)
    family, sample, expert = full_size.meta_family(model, process), process.sample, model.experts[0]
    depth = {"num_layers": _TRACED} | ({"num_single_layers": 2 * _TRACED} if model.family == "flux" else {})
    scale = (30 if model.key == "wan21_1b" else _DEPTHS[model.family]) / _TRACED
    stepper = Stepper(full_size.meta_denoiser(family, process, **depth), process.train)

    def step(resolution: int) -> int:
        batch = full_size.meta_batch(model, expert, bucket_size((4000, 3000), resolution, model.side_multiple), frames)
        return _flops(lambda: stepper.step([batch]))

    training = process.train.steps * scale * statistics.fmean(map(step, process.datasets[0].resolution))
    size = preview_size(process, sample.width / sample.height)
    batch = full_size.meta_batch(model, expert, (size["width"], size["height"]), frames)
    with torch.no_grad():
        forward = scale * _flops(lambda: stepper.loss(batch))
        decode = _flops(lambda: family.decode_latents(full_size.meta_vae(family), batch.latents))
    passes = sample.sample_steps * (2 if family.classifier_free_guidance else 1)
    rounds = len({0, *range(0, process.train.steps, sample.sample_every), process.train.steps})
    return rounds * PROMPTS * (passes * forward + decode) / training


if __name__ == "__main__":
    for model in MODELS.values():
        clips = f" (81-frame clips: {preview_share(model, 81):.1%})" if model.kind == "video" else ""
        print(f"{model.key}: {preview_share(model):.1%}{clips}")
