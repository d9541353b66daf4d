"""A micro-batch, and what the model is conditioned on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from lorapod.models import Expert

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Conditioning:
    text: Tensors
    controls: list[Tensor]  # latents, one batch for each control slot

    def map(self, change: Callable[[Tensor], Tensor]) -> "Conditioning":
        return Conditioning({name: change(t) for name, t in self.text.items()}, [change(t) for t in self.controls])


@dataclass(frozen=True, kw_only=True)
class Batch:
    latents: Tensor  # (batch, channels, frames, height, width), fp32
    noise: Tensor  # the same
    levels: Tensor  # (batch,)
    weights: Tensor  # of the loss: (batch, 1, 1, 1, 1), or with masks (batch, 1, 1, height, width)
    conditioning: Conditioning
    expert: Expert
    strength: float
    dropout_seed: int = 0
    preserved: "Batch | None" = None  # the same under its class's prompts, to be predicted as the base model does

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            latents=change(self.latents),
            noise=change(self.noise),
            levels=change(self.levels),
            weights=change(self.weights),
            conditioning=self.conditioning.map(change),
            preserved=self.preserved and self.preserved.map(change),
        )

    def tensors(self) -> list[Tensor]:
        given = self.conditioning
        return [self.latents, self.noise, self.levels, self.weights, *given.text.values(), *given.controls]
