"""Reading a LoRA or LoKr file that any trainer wrote, as matrices for diffusers' layers.

`lorapod.formats.lora_keys` knows the key forms. It also serves the check of a header on a machine without torch.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors
from peft.utils.other import get_pattern_key
from torch import Tensor

from lorapod.formats.lora_check import check_lora, left_out_warning, shapes_of, size_error
from lorapod.formats.lora_file import starting_error
from lorapod.formats.lora_keys import FileLayer, weight_shape
from lorapod.formats.peft_config import PEFT_CONFIG, PeftConfig, header_with_config, peft_config_of
from lorapod.models import Expert, Model

# One layer's matrices in fp32, with the scale applied. A LoRA has "down" and "up". A LoKr has "lokr_w1", and either
# "lokr_w2" or its parts "lokr_w2_a" and "lokr_w2_b".
Matrices = dict[str, Tensor]
_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class AdapterFile:
    layers: dict[str, Matrices]  # by the layer's name in the transformer
    warnings: list[str]


def read_adapter_file(path: Path, model: Model, expert: Expert, transformer: Any) -> AdapterFile:
    """Read a file's layers for one expert. The transformer gives only their sizes, so it may have no weights."""
    header = header_with_config(path)
    lora = check_lora(path.name, header, model, expert, transformer.config)
    config = peft_config_of(path.name, header.metadata)
    modules: dict[str, Any] = dict(transformer.named_modules())
    layers: dict[str, Matrices] = {}
    absent = []
    with safetensors.safe_open(path, "pt") as file:
        for layer in lora.layers:
            if not modules.keys() >= set(layer.targets):
                absent.append(layer.name)
                continue
            targets = [modules[name] for name in layer.targets]
            heights = [target.out_features for target in targets]
            if weight_shape(shapes_of(layer, header)) != (sum(heights), targets[0].in_features):
                raise size_error(path.name, layer, model)
            matrices = _scaled(layer, {role: file.get_tensor(key).float() for role, key in layer.keys.items()}, config)
            if not all(math.isfinite(matrix.sum()) for matrix in matrices.values()):  # faster than testing each
                raise starting_error(path.name, f"has NaN or infinite weights (at {layer.name}). Give another file")
            layers |= _split(layer, matrices, heights)

    warnings = list(lora.warnings)
    if absent:
        warnings.append(left_out_warning(path.name, absent, f"{model.title} has no such linear layer"))
    is_pefts = all(layer.name.startswith("base_model.") and "alpha" not in layer.keys for layer in lora.layers)
    if is_pefts and config is None:
        warnings.append(
            f"The LoRA {path.name} has PEFT's keys but no {PEFT_CONFIG}, so its alpha is taken to be its "
            "rank, as in diffusers. If it has that file, give the LoRA as a path or a Hub file, with it alongside."
        )
    return AdapterFile(layers, warnings)


def whole(matrices: Matrices, role: str) -> Tensor:
    """Return a LoKr's matrix, which may be held in two parts."""
    return matrices[role] if role in matrices else matrices[f"{role}_a"] @ matrices[f"{role}_b"]


def swap_halves(up: Tensor) -> Tensor:
    """Turn the rows for shift and scale into those for scale and shift, or back."""
    return up.roll(len(up) // 2, dims=0)


def _scaled(layer: FileLayer, tensors: Mapping[str, Tensor], config: PeftConfig | None) -> Matrices:
    matrices = {role: tensor for role, tensor in tensors.items() if role != "alpha"}
    low_rank = next((matrices[role] for role in ("down", "lokr_w2_b", "lokr_w1_b") if role in matrices), None)
    scale = 1.0
    if "alpha" in tensors:
        # Without a rank the alpha means nothing. ostris/ai-toolkit then writes one that is infinite in fp16.
        if low_rank is not None:
            scale = tensors["alpha"].item() / len(low_rank)
    elif config:
        scale = _peft_scale(config, layer)
    if not layer.is_lokr:
        return {"down": matrices["down"], "up": matrices["up"] * scale}
    w2 = {role: matrix for role, matrix in matrices.items() if role.startswith("lokr_w2")}
    return {"lokr_w1": whole(matrices, "lokr_w1") * scale, **w2}


def _peft_scale(config: PeftConfig, layer: FileLayer) -> float:
    name = re.sub(r"^(base_model\.model|transformer|diffusion_model)\.", "", layer.name)

    def value(patterns: Mapping[re.Pattern[str], _Number] | None, default: _Number) -> _Number:
        values = {pattern.pattern: number for pattern, number in (patterns or {}).items()}
        return values.get(get_pattern_key(list(values), name), default)

    rank = value(config.rank_pattern, config.r)
    alpha = value(config.alpha_pattern, config.alpha if layer.is_lokr else config.lora_alpha)
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _split(layer: FileLayer, matrices: Matrices, heights: list[int]) -> dict[str, Matrices]:
    """Give each of a fused layer's parts the whole `down`, and its own rows of `up`."""
    if layer.is_lokr:
        return {layer.targets[0]: matrices}
    up = matrices["up"]
    if layer.is_swapped:
        up = swap_halves(up)
    parts = zip(layer.targets, up.split(heights), strict=True)
    return {name: {"down": matrices["down"], "up": rows} for name, rows in parts}
