"""The flow-matching sampler. It calls the same `predict` as training does."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from lorapod.config.samples import PreviewRequest
from lorapod.models.spec import LatentSpec
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import Family
from lorapod_trainer.families.solvers import Euler, Solver
from lorapod_trainer.flow import Shift
from lorapod_trainer.model.diffusion_model import DiffusionModel


def starting_noise(latent: LatentSpec, request: PreviewRequest, dtype: torch.dtype = torch.float32) -> Tensor:
    """Draw the noise in `dtype`, as a stock pipeline does from a generator on the CPU. Return it in fp32."""
    shape = (1, *latent.shape((request.width, request.height), request.frames))
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(request.seed)).float()


def solver_for(family: Family, request: PreviewRequest) -> Solver:
    if request.shift:
        return Euler(Shift(request.shift), request.steps)
    shape = family.model.spec.latent.shape((request.width, request.height), request.frames)
    return family.solver(shape, request.steps)


def denoise(
    model: DiffusionModel, request: PreviewRequest, positive: Conditioning, negative: Conditioning | None
) -> Iterator[Tensor]:
    """Yield the latents after each step, so that the caller can stop between two steps."""
    family = model.family
    noise_dtype = torch.float32 if family.draws_fp32_noise else family.dtype
    latents = starting_noise(family.model.spec.latent, request, noise_dtype).to(family.device)
    positive = model.padded(latents, positive)
    if negative is not None:
        negative = model.padded(latents, negative)
    solver = solver_for(family, request)
    predict = functools.partial(model.predict, guidance=request.guidance, strength=request.strength)
    for index, level in enumerate(solver.levels):
        # At the boundary itself diffusers takes the high-noise expert, which is listed first.
        expert = next(expert for expert in family.model.experts if level >= expert.noise_range[0])
        levels = torch.full((1,), level, device=family.device)
        velocity = predict(expert, latents, levels, positive).float()
        if negative is not None:
            unconditional = predict(expert, latents, levels, negative).float()
            velocity = family.guide(velocity, unconditional, request.guidance)
        latents = solver.step(index, latents, velocity)
        yield latents
