"""The flow-matching Euler sampler. It calls the same `predict` as training does."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from lorapod.config.samples import PreviewRequest
from lorapod.models.spec import LatentSpec
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.flow import Shift
from lorapod_trainer.model.diffusion_model import DiffusionModel


def starting_noise(latent: LatentSpec, request: PreviewRequest) -> Tensor:
    shape = (1, *latent.shape((request.width, request.height), request.frames))
    return torch.randn(shape, generator=torch.Generator().manual_seed(request.seed))


def denoise(
    model: DiffusionModel, request: PreviewRequest, positive: Conditioning, negative: Conditioning | None
) -> Iterator[Tensor]:
    """Yield the latents after each step, so that the caller can stop between two steps."""
    family = model.family
    latents = starting_noise(family.model.spec.latent, request).to(family.device)
    positive = model.padded(latents, positive)
    if negative is not None:
        negative = model.padded(latents, negative)
    shift = Shift(request.shift) if request.shift else family.sampling_shift(latents.shape, request.steps)
    schedule = shift.schedule(request.steps)
    predict = functools.partial(model.predict, guidance=request.guidance, strength=request.strength)
    for level, next_level in itertools.pairwise(schedule):
        # At the boundary itself diffusers takes the high-noise expert, which is listed first.
        expert = next(expert for expert in family.model.experts if level >= expert.noise_range[0])
        levels = torch.full((1,), level, device=family.device)
        velocity = predict(expert, latents, levels, positive).float()
        if negative is not None:
            unconditional = predict(expert, latents, levels, negative).float()
            velocity = family.guide(velocity, unconditional, request.guidance)
        latents = latents + (next_level - level) * velocity
        yield latents
