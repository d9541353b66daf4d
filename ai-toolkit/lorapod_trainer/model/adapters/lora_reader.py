"""Reading LoRA and LoKr files in the key formats that other trainers write."""

import re
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from lorapod.core.errors import JobError
from lorapod.models import Expert, Model
from lorapod_trainer.model.adapters.base import FileStem

LayerTensors = dict[str, Tensor]  # by role: "down", "up", "alpha", the name of a LoKr's matrix, or "other"
_PREFIX = re.compile(r"^(?:transformer\.|diffusion_model\.)?(?:transformer_([12])\.)?")
_EXPERT_NUMBERS = {"high_noise": "1", "low_noise": "2"}  # in a Wan 2.2 file that holds both experts
_ROLES = {
    ".lora_A.weight": "down",
    ".lora_down.weight": "down",
    ".lora_B.weight": "up",
    ".lora_up.weight": "up",
    ".alpha": "alpha",
    **{f".lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b")},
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


def read_trained_layers(
    path: Path, model: Model, expert: Expert, names: Iterable[str], file_stem: FileStem
) -> tuple[dict[str, LayerTensors], list[str]]:
    """Read a file to start from. Return its tensors for those of the named layers that it has, and warnings."""
    unused = read_layers(path, expert)
    total = len(unused)
    layers = {}
    for name in names:
        tensors = pop_layer(unused, name, file_stem)
        if tensors:
            layers[name] = tensors
    if not layers:
        raise file_error(path, f"has none of the layers that this job trains. Give a LoRA for {model.key}")
    if not unused:
        return layers, []
    warning = (
        f"{len(unused)} of the {total} layers in {path.name}, such as {min(unused)}, were left out, "
        "because this job does not train them."
    )
    return layers, [warning]


def file_error(path: Path, problem: str) -> JobError:
    return JobError("weights", f"pretrained_lora_path {path.name} {problem}.")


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
