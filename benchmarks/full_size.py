"""The models at full size without their files: on the meta device, or with random weights on a real device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.families import shapes_of
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.config.schema import ProcessConfig
from lorapod.formats.plan import BucketPlan, Plan
from lorapod.hardware.machine import Ranks
from lorapod.models import Expert, Model
from lorapod.planning.workload import Bucket
from lorapod_trainer.batch import Batch
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.model import synthetic
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.load import load_transformers
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.forward_backward import ForwardBackward
from lorapod_trainer.train.step import Stepper

META = torch.device("meta")


class RandomWeights(synthetic.RandomWeights):
    def read(self, name: str, like: Tensor) -> Tensor:
        if self.device == META:
            # This runs on another thread, which no trace sees. The trace counts the tensor when `to` creates it.
            return _Arriving(like)  # type: ignore[return-value]
        return super().read(name, like)


@dataclass
class _Arriving:
    """A stand-in for a weight that has been read, but is not on the device yet."""

    like: Tensor

    def to(self, device: torch.device) -> Tensor:
        return torch.empty(self.like.shape, dtype=self.like.dtype, device=device)


def preset_process(model: Model, /, **sections: Mapping[str, Any]) -> ProcessConfig:
    """Return the model's preset, with other values in some sections. "datasets" means the first dataset."""
    block = load_preset(model)
    for name, values in sections.items():
        section = block[name][0] if name == "datasets" else block[name]
        section.update(values)
    return parse_process(block)


def family_on(model: Model, process: ProcessConfig, device: torch.device = META) -> Family:
    dtype = torch.bfloat16 if process.train.dtype == "bf16" else torch.float32
    return family_of(model)(model, {}, process.model.model_kwargs, device, dtype)


def plain_plan(blocks: int, *, whole: int = 0, selective: int = 0, cuda_graph: bool = False, **choices: Any) -> Plan:
    """Make a plan without the planner. It treats all buckets alike, and uses only the techniques that are given."""
    bucket = BucketPlan(
        width=0,
        height=0,
        frames=1,
        tokens=0,
        checkpointed_blocks=whole,
        selective_blocks=selective,
        cuda_graph=cuda_graph,
    )
    return Plan(device="", dtype="", blocks=blocks, buckets=[bucket], **choices)


def stepper_for(
    family: Family, process: ProcessConfig, plan: Plan, config: Mapping[str, Any], reporter: Reporter | None = None
) -> Stepper:
    """Build a stepper on random weights, with the trainer's own code."""
    transformers = load_transformers(family, family.model.experts, plan, RandomWeights(config, family.device))
    denoiser = Denoiser(family, transformers, process, 0, plan)
    return Stepper(
        ForwardBackward(denoiser, process.train, reporter or Reporter(lambda event: None)),
        process.train,
        ProcessGroup(Ranks(), family.device),
    )


def random_vae(family: Family) -> Any:
    with family.device:
        vae = family.vae_class(**shapes_of(family.model).VAE_CONFIG)
    return torch.nn.Module.to(vae, family.vae_dtype).requires_grad_(False)


def random_batch(stepper: Stepper, expert: Expert, bucket: Bucket, items: int = 1) -> Batch:
    return synthetic.random_batch(stepper.denoiser, expert, bucket, items)
