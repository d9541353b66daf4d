"""A loaded model that can predict. It needs no training job."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lorapod.formats.plan import Plan
from lorapod.models import Expert
from lorapod.process import liveness
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import Family
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.model.adapters import Adapter


class DiffusionModel:
    """A family's transformers, one for each expert, and the adapters that are on them."""

    def __init__(
        self,
        family: Family,
        transformers: Mapping[Expert, Any],
        plan: Plan,
        adapters: Mapping[Expert, Adapter] | None = None,
    ) -> None:
        self.family = family
        self.transformers = transformers
        self.plan = plan
        self.adapters = dict(adapters or {})
        self.attention = Attention(plan.attention)
        self.longest_text = 0  # in tokens; if the plan pads text, shorter texts are padded to this length
        for transformer in transformers.values():
            family.install_attention(transformer, self.attention)

    def image_tokens(self, latents: Tensor, conditioning: Conditioning) -> int:
        """Count the tokens of one item's target and controls."""
        latent = self.family.model.spec.latent
        if self.family.model.starts_from_picture:  # its start clip adds channels, and no tokens
            return latent.tokens_in(latents.shape)
        return sum(latent.tokens_in(image.shape) for image in (latents, *conditioning.controls))

    def padded(self, latents: Tensor, conditioning: Conditioning) -> Conditioning:
        """Pad the text if the plan says so. Each new shape costs a cuDNN plan and a CUDA graph."""
        if not self.plan.padded_text:
            return conditioning
        return self.family.pad_text(conditioning, self.image_tokens(latents, conditioning), self.longest_text)

    def predict(
        self,
        expert: Expert,
        noisy: Tensor,
        levels: Tensor,
        conditioning: Conditioning,
        *,
        guidance: float,
        strength: float,
    ) -> Tensor:
        """Predict the velocity, with the expert's adapter at `strength`."""
        liveness.report_work()
        if expert in self.adapters:
            self.adapters[expert].strength = strength
        return self.family.predict(
            self.transformers[expert], noisy.to(self.family.dtype), levels, conditioning, guidance
        )

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Run the model as a user will: without dropout, and without the training assistant."""
        self._set_training(False)
        try:
            yield
        finally:
            self._set_training(True)

    def _set_training(self, training: bool) -> None:
        for transformer in self.transformers.values():
            transformer.train(training)
