"""Reading LoRA files in the key formats that other trainers write."""

import re
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from lorapod.models import Expert
from lorapod_trainer.model.adapters.base import FileStem

LayerTensors = dict[str, Tensor]  # by role: "down", "up", "alpha" or "other"
_PREFIX = re.compile(r"^(?:transformer\.|diffusion_model\.)?(?:transformer_([12])\.)?")
_EXPERT_NUMBERS = {"high_noise": "1", "low_noise": "2"}  # in a Wan 2.2 file that holds both experts
_ROLES = {
    ".lora_A.weight": "down",
    ".lora_down.weight": "down",
    ".lora_B.weight": "up",
    ".lora_up.weight": "up",
    ".alpha": "alpha",
}


def read_layers(path: Path, expert: Expert) -> dict[str, LayerTensors]:
    """Read the tensors of each of the expert's layers. A layer's name is the one in the file, without its prefix."""
    expert_number = _EXPERT_NUMBERS.get(expert.name or "")
    layers: dict[str, LayerTensors] = {}
    for key, tensor in safetensors.torch.load_file(path).items():
        prefix = _PREFIX.match(key)
        if prefix and prefix[1] in (None, expert_number):
            stem, role = _split_role(key)
            layers.setdefault(stem[prefix.end() :], {})[role] = tensor
    return layers


def pop_layer(layers: dict[str, LayerTensors], name: str, file_stem: FileStem) -> LayerTensors | None:
    """Remove and return a layer's tensors. The file may use the model's original name for it, or diffusers' `name`."""
    original_name = _PREFIX.sub("", file_stem(name))
    return layers.pop(original_name, None) or layers.pop(name, None)


def matrices_fit(tensors: LayerTensors, layer: nn.Linear) -> bool:
    """Return whether both matrices are there, and their product has the shape of the layer's weight."""
    if "down" not in tensors or "up" not in tensors:
        return False
    down = tensors["down"]
    return down.shape[1:] == (layer.in_features,) and tensors["up"].shape == (layer.out_features, len(down))


def _split_role(key: str) -> tuple[str, str]:
    for suffix, role in _ROLES.items():
        if key.endswith(suffix):
            return key.removesuffix(suffix), role
    return key, "other"
