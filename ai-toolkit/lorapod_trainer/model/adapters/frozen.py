"""Frozen LoRAs that become part of the base model: a training assistant, or a recovery adapter for quantisation."""

from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from lorapod.core.errors import JobError
from lorapod.formats.lora_check import shapes_of
from lorapod.formats.lora_keys import contents_of, weight_shape
from lorapod.formats.safetensors_header import HeaderError, read_header
from lorapod.models import Expert
from lorapod_trainer.families import Family
from lorapod_trainer.layers.linear import Branch


def load_frozen_lora(
    family: Family, expert: Expert, transformer: nn.Module, path: Path, setting: str
) -> dict[str, Branch]:
    """Read a LoRA file as branches, by the name of their layer. Errors tell the user to correct `setting`.

    The file's alpha is ignored, as it is by the trainer that such adapters were made with.
    """

    def mismatch(layer_name: str) -> JobError:
        return JobError(
            "weights",
            f"The adapter {path} does not fit this transformer (at {layer_name}). "
            f"Set {setting} to a plain LoRA that was made for this model.",
        )

    try:
        header = read_header(path)
    except HeaderError as error:
        raise JobError("weights", f"The adapter {path} ({setting}) {error}.") from None
    contents = contents_of(header.tensors, family.model, expert)
    unusable = [*contents.unknown, *contents.repeated, *contents.text_encoder, *contents.foreign.values()]
    if unusable or not contents.layers:
        raise mismatch(min(unusable, default="any layer"))
    modules: dict[str, Any] = dict(transformer.named_modules())
    branches = {}
    with safetensors.safe_open(path, "pt") as file:
        for layer in contents.layers:
            name = layer.targets[0]
            is_plain = name in modules and not (layer.is_lokr or layer.is_swapped)
            if not is_plain or weight_shape(shapes_of(layer, header)) != modules[name].weight.shape:
                raise mismatch(name)
            down = file.get_tensor(layer.keys["down"]).to(family.device, modules[name].weight.dtype, copy=True)
            up = file.get_tensor(layer.keys["up"]).to(family.device, modules[name].weight.dtype, copy=True)
            branches[name] = Branch(down, up)
    return branches
