"""The transformers of a model, each with its LoRA."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.jobfile.checks import trained_experts
from lorapod.jobfile.schema import Process
from lorapod.models import Expert
from lorapod.weights.parts import ADAPTER
from lorapod_trainer.adapter import FrozenAdapter
from lorapod_trainer.families import Conditioning, Family
from lorapod_trainer.lora import Lora


class Denoiser:
    def __init__(self, family: Family, transformers: Mapping[Expert, Any], process: Process, seed: int) -> None:
        self.family = family
        self.transformers = transformers
        self.loras: dict[Expert, Lora] = {}
        self._adapters: list[FrozenAdapter] = []
        generator = torch.Generator().manual_seed(seed)
        for expert, transformer in transformers.items():
            transformer.requires_grad_(False)
            if ADAPTER in family.paths:
                self._adapters.append(FrozenAdapter(transformer, family.paths[ADAPTER], family.dtype))
            if expert in trained_experts(family.model, process):
                self.loras[expert] = Lora(transformer, family.blocks, process.network, generator)
                if process.train.gradient_checkpointing:
                    transformer.enable_gradient_checkpointing()
            transformer.train()

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Checkpoints use these names."""
        return {
            f"{expert.component}.{name}": parameter
            for expert, lora in self.loras.items()
            for name, parameter in lora.named_parameters().items()
        }

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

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
            self.loras[expert].set_strength(strength)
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

    def _set_training(self, training: bool) -> None:
        for transformer in self.transformers.values():
            transformer.train(training)
        for adapter in self._adapters:
            adapter.enabled = training
