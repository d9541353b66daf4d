"""Starting from an existing LoRA: `network.pretrained_lora_path`."""

from pathlib import Path

import torch
from torch import Tensor

from lorapod.core.errors import JobError
from lorapod.formats.lora_file import pretrained_files
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters.frozen import layers_in, take_layer
from lorapod_trainer.model.denoiser import Denoiser


def load_pretrained(job: TrainerJob, denoiser: Denoiser) -> list[str]:
    """Afterwards the model computes what it would with that LoRA at strength 1. Returns warnings."""
    warnings = []
    for expert, path in pretrained_files(job.model, job.process).items():
        lora, found = denoiser.loras[expert], layers_in(path, expert)
        total = len(found)
        for name, layer in lora.layers.items():
            if pair := take_layer(found, denoiser.family, name):
                lora.load(name, *_matrices(path, name, pair, layer.down, layer.up))
        if len(found) == total:
            raise _misfit(path, f"has none of the layers that this job trains: give a LoRA for {job.model.key}")
        if found:
            warnings.append(
                f"{len(found)} of the {total} layers in {path.name}, such as {min(found)}, are not trained here "
                "and were left out."
            )
    return warnings


def _matrices(
    path: Path, name: str, pair: dict[str, Tensor], own_down: Tensor, own_up: Tensor
) -> tuple[Tensor, Tensor]:
    down, up = (pair.get(role, torch.empty(0)).float() for role in ("down", "up"))
    if (*up.shape, *down.shape[1:]) != (len(own_up), len(down), own_down.shape[1]):
        raise _misfit(path, f"does not fit this transformer (at {name}): give a LoRA that was made for it")
    if len(down) > len(own_down):
        raise _misfit(path, f"has rank {len(down)}, and this job {len(own_down)}: set lora_rank to {len(down)} or more")
    if not (down.isfinite().all() and up.isfinite().all()):
        raise _misfit(path, f"holds NaN or infinite weights (at {name}): give another LoRA")
    return down, (up * pair["alpha"].float() / len(down) if "alpha" in pair else up)


def _misfit(path: Path, problem: str) -> JobError:
    return JobError("weights", f"pretrained_lora_path {path.name} {problem}.")
