"""A micro-batch, and what the model is conditioned on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from lorapod.models import Expert

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Conditioning:
    text: Tensors
    controls: list[Tensor]  # latents, one batch for each control slot, or an image-to-video model's start clip

    def map(self, change: Callable[[Tensor], Tensor]) -> "Conditioning":
        """Return a copy in which `change` has been applied to each tensor."""
        text = {name: change(tensor) for name, tensor in self.text.items()}
        return Conditioning(text, [change(latents) for latents in self.controls])


@dataclass(frozen=True, kw_only=True)
class Batch:
    latents: Tensor  # (batch, channels, frames, height, width), fp32
    noise: Tensor  # shaped like the latents
    levels: Tensor  # the noise levels: (batch,)
    weights: Tensor  # of the loss: (batch, 1, 1, 1, 1), or with masks (batch, 1, 1, height, width)
    conditioning: Conditioning
    expert: Expert
    strength: float  # of the adapter
    dropout_seed: int = 0
    # For output preservation: this batch with the class word in its prompts. The target is the base model's prediction.
    preserved: "Batch | None" = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a copy in which `change` has been applied to each tensor."""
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
        """Return the batch's tensors in a fixed order, without those of `preserved`."""
        text = self.conditioning.text.values()
        return [self.latents, self.noise, self.levels, self.weights, *text, *self.conditioning.controls]
