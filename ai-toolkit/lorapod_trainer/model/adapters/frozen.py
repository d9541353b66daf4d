"""Reading other people's LoRA files, and the frozen ones that become part of the base."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from lorapod.core.errors import JobError
from lorapod.models import Expert
from lorapod_trainer.families import Family
from lorapod_trainer.layers.linear import Branch

Layers = dict[str, dict[str, Tensor]]
_PREFIX = re.compile(r"^(?:transformer\.|diffusion_model\.)?(?:transformer_([12])\.)?")
_SUFFIX = re.compile(r"\.(lora_A\.weight|lora_down\.weight|lora_B\.weight|lora_up\.weight|alpha)$")
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", "alpha": "alpha"}
_EXPERT_NUMBERS = {"high_noise": "1", "low_noise": "2"}  # in a Wan 2.2 file that holds both


def layers_in(path: Path, expert: Expert) -> Layers:
    """Each layer's `down`, `up` and `alpha`, under its name in the file less any prefix."""
    layers: Layers = {}
    for key, tensor in safetensors.torch.load_file(path).items():
        prefix, suffix = _PREFIX.match(key), _SUFFIX.search(key)
        if prefix and prefix[1] in (None, _EXPERT_NUMBERS.get(expert.name or "")):
            stem = key[prefix.end() : suffix.start() if suffix else None]
            layers.setdefault(stem, {})[_ROLES[suffix[1].partition(".")[0]] if suffix else "other"] = tensor
    return layers


def take_layer(layers: Layers, family: Family, name: str) -> dict[str, Tensor] | None:
    """Under its original name or diffusers'."""
    return layers.pop(_PREFIX.sub("", family.lora_stem(name)), None) or layers.pop(name, None)


def frozen_branches(family: Family, transformer: nn.Module, layers: Layers, misfit: str) -> dict[str, Branch]:
    """By layer. Alpha is ignored, as by the trainer that such adapters were made with. `misfit` is the error's
    text, with a place for the layer."""
    branches = {}
    layer: Any
    for name, layer in transformer.named_modules():
        if isinstance(layer, nn.Linear) and (pair := take_layer(layers, family, name)):
            down, up = pair.get("down"), pair.get("up")
            if down is None or up is None:
                raise JobError("weights", misfit.replace("{}", name))
            if (*up.shape, *down.shape[1:]) != (layer.out_features, len(down), layer.in_features):
                raise JobError("weights", misfit.replace("{}", name))
            down, up = (matrix.to(family.device, layer.weight.dtype) for matrix in (down, up))
            branches[name] = Branch(down, up)
    if layers or not branches:
        raise JobError("weights", misfit.replace("{}", min(layers, default="any layer")))
    return branches
