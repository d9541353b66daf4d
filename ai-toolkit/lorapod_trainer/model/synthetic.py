"""Random weights and batches of a model's real shapes, for work that depends on shapes alone."""

import collections
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorapod.models import Expert
from lorapod.planning.workload import Bucket
from lorapod_trainer.batch import Batch
from lorapod_trainer.model.denoiser import Denoiser


@dataclass
class RandomWeights:
    """Random weights that keep the activations near 1.

    A tensor is seeded by its name and by how often it has been read, so each expert gets other values.
    """

    config: Mapping[str, Any]
    device: torch.device
    _reads: collections.Counter[str] = field(default_factory=collections.Counter)

    def read(self, name: str, like: Tensor) -> Tensor:
        self._reads[name] += 1
        seed = zlib.crc32(name.encode(), self._reads[name])
        generator = torch.Generator(self.device).manual_seed(seed)
        values = torch.randn(like.shape, dtype=like.dtype, device=self.device, generator=generator)
        if like.ndim > 1:
            return values.mul_(like[0].numel() ** -0.5)
        mean = 1.0 if name.endswith("weight") else 0.0  # a norm's weight, or a bias
        return values.mul_(0.02).add_(mean)


def random_batch(denoiser: Denoiser, expert: Expert, bucket: Bucket, items: int = 1) -> Batch:
    """Make a batch on the denoiser's device."""
    family = denoiser.family
    config = denoiser.transformers[expert].config

    def random(*shape: int) -> Tensor:
        return torch.randn(items, *shape, device=family.device)

    def latents(width: int, height: int, frames: int = 1) -> Tensor:
        return random(*family.model.spec.latent.shape((width, height), frames))

    controls = [latents(*size) for size in bucket.controls]
    if family.model.starts_from_picture:
        controls = [latents(*bucket.size, bucket.frames)]
    return Batch(
        latents=latents(*bucket.size, bucket.frames),
        noise=latents(*bucket.size, bucket.frames),
        levels=random().sigmoid(),
        weights=torch.ones(items, 1, 1, 1, 1, device=family.device),
        conditioning=family.random_conditioning(config, items, bucket.text_tokens, controls),
        expert=expert,
        strength=1.0,
    )
