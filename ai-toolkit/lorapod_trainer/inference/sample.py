"""Drawing a picture: flow-match Euler, through the same `predict` that training uses."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from lorapod.config.samples import PreviewRequest
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.model.denoiser import Denoiser

_CHANNELS = 16


def starting_noise(preview: PreviewRequest) -> Tensor:
    shape = (1, _CHANNELS, (preview.frames - 1) // 4 + 1, preview.height // 8, preview.width // 8)
    return torch.randn(shape, generator=torch.Generator().manual_seed(preview.seed))


def denoise(
    denoiser: Denoiser, preview: PreviewRequest, positive: Conditioning, negative: Conditioning | None
) -> Iterator[Tensor]:
    """The latents after each step, so that the caller can give up between two."""
    family = denoiser.family
    latents = starting_noise(preview).to(family.device)
    prompts = [denoiser.padded(latents, given) for given in (positive, negative) if given is not None]
    for level, next_level in itertools.pairwise(family.sampling_shift(latents.shape).schedule(preview.steps)):
        # At the boundary itself diffusers takes the high-noise expert, which is listed first.
        expert = next(expert for expert in family.model.experts if level >= expert.noise_range[0])
        levels = torch.full((1,), level, device=family.device)
        velocity, *unconditional = (
            denoiser.predict(
                expert, latents, levels, given, guidance=preview.guidance, strength=preview.strength
            ).float()
            for given in prompts
        )
        if unconditional:
            velocity = family.guide(velocity, unconditional[0], preview.guidance)
        latents = latents + (next_level - level) * velocity
        yield latents
