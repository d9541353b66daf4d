"""Starting from an existing LoRA: `network.pretrained_lora_path`."""

import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lorapod.errors import JobError
from lorapod.lorafile import pretrained_files
from lorapod.models import Expert
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.job import Job

_PREFIX = re.compile(r"^(?:transformer\.|diffusion_model\.)?(?:transformer_([12])\.)?")
_SUFFIX = re.compile(r"\.(lora_A\.weight|lora_down\.weight|lora_B\.weight|lora_up\.weight|alpha)$")
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", "alpha": "alpha"}
_EXPERT_NUMBERS = {"high_noise": "1", "low_noise": "2"}  # in a Wan 2.2 file that holds both


def load_pretrained(job: Job, denoiser: Denoiser) -> list[str]:
    """Afterwards the model computes what it would with that LoRA at strength 1. Returns warnings."""
    warnings = []
    for expert, path in pretrained_files(job.model, job.process).items():
        lora, found = denoiser.loras[expert], _layers_in(path, expert)
        total = len(found)
        for name, layer in lora.layers.items():
            if pair := found.pop(_PREFIX.sub("", denoiser.family.lora_stem(name)), None) or found.pop(name, None):
                lora.load(name, *_matrices(path, name, pair, layer.down, layer.up))
        if len(found) == total:
            raise _misfit(path, f"has none of the layers that this job trains: give a LoRA for {job.model.key}")
        if found:
            warnings.append(
                f"{len(found)} of the {total} layers in {path.name}, such as {min(found)}, are not trained here "
                "and were left out."
            )
    return warnings


def _layers_in(path: Path, expert: Expert) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in safetensors.torch.load_file(path).items():
        prefix, suffix = _PREFIX.match(key), _SUFFIX.search(key)
        if prefix and prefix[1] in (None, _EXPERT_NUMBERS.get(expert.name or "")):
            stem = key[prefix.end() : suffix.start() if suffix else None]
            layers.setdefault(stem, {})[_ROLES[suffix[1].partition(".")[0]] if suffix else "other"] = tensor.float()
    return layers


def _matrices(
    path: Path, name: str, pair: dict[str, Tensor], own_down: Tensor, own_up: Tensor
) -> tuple[Tensor, Tensor]:
    down, up = pair.get("down", torch.empty(0)), pair.get("up", torch.empty(0))
    if (*up.shape, *down.shape[1:]) != (len(own_up), len(down), own_down.shape[1]):
        raise _misfit(path, f"does not fit this transformer (at {name}): give a LoRA that was made for it")
    if len(down) > len(own_down):
        raise _misfit(path, f"has rank {len(down)}, and this job {len(own_down)}: set lora_rank to {len(down)} or more")
    if not (down.isfinite().all() and up.isfinite().all()):
        raise _misfit(path, f"holds NaN or infinite weights (at {name}): give another LoRA")
    return down, (up * pair["alpha"] / len(down) if "alpha" in pair else up)


def _misfit(path: Path, problem: str) -> JobError:
    return JobError("weights", f"pretrained_lora_path {path.name} {problem}.")
