"""The transformers of a model, each with its LoRA."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.checks import trained_experts
from lorapod.config.schema import ProcessConfig
from lorapod.formats.plan import BucketPlan, Plan
from lorapod.models import Expert
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import Family
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Lora
from lorapod_trainer.transforms.checkpointing import Checkpointing


def image_tokens(latents: Tensor, conditioning: Conditioning) -> int:
    """Count the tokens of one item's target and controls."""
    return sum(each.shape[2:].numel() // 4 for each in (latents, *conditioning.controls))


class Denoiser:
    def __init__(
        self, family: Family, transformers: Mapping[Expert, Any], process: ProcessConfig, seed: int, plan: Plan
    ) -> None:
        self.family = family
        self.plan = plan
        self.transformers = transformers
        self.loras: dict[Expert, Lora] = {}
        self.attention = Attention(plan.attention)
        self.longest_text = 0  # in tokens, of the job's captions
        generator = torch.Generator().manual_seed(seed)
        layout = family.layout if plan.joins_layers else replace(family.layout, shared_inputs=())
        for expert, transformer in transformers.items():
            family.install_attention(transformer, self.attention)
            if expert in trained_experts(family.model, process):
                self.loras[expert] = Lora(transformer, layout, process.network, family.dtype, generator)
            transformer.train()
        blocks = [family.blocks_of(transformer) for transformer in transformers.values()]
        self._has_dropout = process.network.dropout > 0
        self.checkpointing = Checkpointing(blocks, has_dropout=self._has_dropout, keeps_mlp=plan.keeps_mlp_output)

    def bucket_plan(self, latents: Tensor, conditioning: Conditioning) -> BucketPlan:
        return self.plan.bucket_for(image_tokens(latents, conditioning))

    def padded(self, latents: Tensor, conditioning: Conditioning) -> Conditioning:
        """Pad the text if the plan says so. Each new shape costs a cuDNN plan and a CUDA graph."""
        if not self.plan.padded_text:
            return conditioning
        return self.family.pad_text(conditioning, image_tokens(latents, conditioning), self.longest_text)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Checkpoints use these names."""
        return {
            f"{expert.component}.{name}": parameter
            for expert, lora in self.loras.items()
            for name, parameter in lora.named_parameters().items()
        }

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    def seed_dropout(self, seed: int) -> None:
        """It draws from the device's default generator. Nothing else in training does."""
        if self._has_dropout:
            (torch.cuda if self.family.device.type == "cuda" else torch.default_generator).manual_seed(seed)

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
        if expert in self.loras:
            self.loras[expert].strength = strength
        bucket = self.bucket_plan(noisy, conditioning)
        self.checkpointing.whole, self.checkpointing.selective = bucket.checkpointed_blocks, bucket.selective_blocks
        return self.family.predict(
            self.transformers[expert], noisy.to(self.family.dtype), levels, conditioning, guidance
        )

    @contextlib.contextmanager
    def as_released(self) -> Iterator[None]:
        """The model as a user will run it: no dropout, and no training adapter."""
        self._set_training(False)
        try:
            yield
        finally:
            self._set_training(True)

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        dropouts = nn.ModuleList(layer.lora_dropout for lora in self.loras.values() for layer in lora.layers.values())
        dropouts.eval()
        try:
            yield
        finally:
            dropouts.train()

    def _set_training(self, training: bool) -> None:
        for transformer in self.transformers.values():
            transformer.train(training)
