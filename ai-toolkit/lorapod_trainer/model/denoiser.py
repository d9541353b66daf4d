"""A model that is being trained."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.config.checks import trained_experts
from lorapod.config.schema import ProcessConfig
from lorapod.config.trained_layers import trained_network
from lorapod.formats.plan import BucketPlan, Plan
from lorapod.models import Expert
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import Family
from lorapod_trainer.model.adapters import add_adapter
from lorapod_trainer.model.diffusion_model import DiffusionModel
from lorapod_trainer.transforms.checkpointing import Checkpointing


class Denoiser(DiffusionModel):
    """A model with a new adapter on each expert that the job trains, and with gradient checkpointing."""

    def __init__(
        self, family: Family, transformers: Mapping[Expert, Any], process: ProcessConfig, seed: int, plan: Plan
    ) -> None:
        super().__init__(family, transformers, plan)
        generator = torch.Generator().manual_seed(seed)
        network = trained_network(family.model, process)
        for expert, transformer in transformers.items():
            if expert in trained_experts(family.model, process):
                self.adapters[expert] = add_adapter(family, transformer, network, plan, generator)
            transformer.train()
        blocks = [family.blocks_of(transformer) for transformer in transformers.values()]
        self._has_dropout = process.network.lora_dropout > 0
        self.checkpointing = Checkpointing(blocks, has_dropout=self._has_dropout, keeps_mlp=plan.keeps_mlp_output)

    def bucket_plan(self, latents: Tensor, conditioning: Conditioning) -> BucketPlan:
        return self.plan.bucket_for(self.image_tokens(latents, conditioning))

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of all adapters. Checkpoints store them under these names."""
        return {
            f"{expert.component}.{name}": parameter
            for expert, adapter in self.adapters.items()
            for name, parameter in adapter.named_parameters().items()
        }

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    def seed_dropout(self, seed: int) -> None:
        """Seed the device's default generator. Dropout uses it, and nothing else in training does."""
        if not self._has_dropout:
            return
        if self.family.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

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
        """Predict the velocity, and checkpoint as many blocks as the plan says for an input of this size."""
        bucket = self.bucket_plan(noisy, conditioning)
        self.checkpointing.whole = bucket.checkpointed_blocks
        self.checkpointing.selective = bucket.selective_blocks
        return super().predict(expert, noisy, levels, conditioning, guidance=guidance, strength=strength)

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        dropouts = nn.ModuleList(dropout for adapter in self.adapters.values() for dropout in adapter.dropouts())
        dropouts.eval()
        try:
            yield
        finally:
            dropouts.train()
