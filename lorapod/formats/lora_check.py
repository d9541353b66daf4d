"""Checking from its header that a job can start from a LoRA or LoKr file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.units import format_count
from lorapod.formats.lora_file import starting_error
from lorapod.formats.lora_keys import (
    FileContents,
    FileLayer,
    Foreign,
    Shape,
    contents_of,
    weight_shape,
    without_index,
)
from lorapod.formats.peft_config import peft_config_of
from lorapod.formats.safetensors_header import Header
from lorapod.models import MODELS, Expert, Model

_PLAIN = "Give a plain LoRA or a LoKr"
_FOREIGN_PROBLEMS = {
    Foreign.DORA: "is a DoRA, whose magnitudes a LoRA cannot hold",
    Foreign.LOHA: "is a LoHa, which lorapod does not train",
    Foreign.OFT: "is an OFT adapter, which lorapod does not train",
    Foreign.TUCKER: "has convolutions in Tucker form, which lorapod does not train",
    Foreign.DIRECT: "also changes whole weights, biases or norms, which a LoRA cannot hold",
}
_NAMED_MODELS = 3


@dataclass(frozen=True, kw_only=True)
class CheckedLora:
    """A file that one expert can start from."""

    name: str  # for messages
    header: Header
    layers: list[FileLayer]
    is_shared: bool  # False if its keys say which expert they are for
    warnings: list[str]

    @property
    def is_lokr(self) -> bool:
        return self.layers[0].is_lokr


def shapes_of(layer: FileLayer, header: Header) -> dict[str, Shape]:
    """Return the shape of each of a layer's tensors, by role."""
    return {role: header.tensors[key].shape for role, key in layer.keys.items()}


def block_layers(model: Model, config: Mapping[str, Any]) -> dict[str, Shape]:
    """Return the weight's shape for each layer in the main blocks of a transformer with this config."""
    return {
        f"{name}.{layer.name}": (layer.out_features, layer.in_features)
        for name, block in model.spec.architecture(config).blocks
        for layer in block.layers
    }


def check_lora(
    name: str,
    header: Header,
    model: Model,
    expert: Expert,
    config: Mapping[str, Any] | None,
    *,
    may_resume: bool = False,
) -> CheckedLora:
    """Raise unless the file can be honoured. Without the transformer's `config`, other sizes are not ruled out.

    A job that `may_resume` has its weights in a checkpoint, so tensors that no job can start from are only a warning.
    """
    contents = contents_of(header.tensors, model, expert)
    if not (may_resume and contents.layers):
        _check_kind(name, contents)
    _check_model(name, header, contents, model, expert, config)
    for layer in contents.layers:
        _check_layer(name, header, layer)
    if len({layer.is_lokr for layer in contents.layers}) > 1:
        raise starting_error(name, "has both LoRA and LoKr layers. Give a file that has one kind")
    peft_config_of(name, header.metadata)
    return CheckedLora(
        name=name,
        header=header,
        layers=contents.layers,
        is_shared=contents.is_shared,
        warnings=_warnings(name, contents, model),
    )


def left_out_warning(name: str, layers: list[str], reason: str) -> str:
    example = layers[0][:200]
    count = format_count(len(layers), "layer")
    return f"{count} of the LoRA {name}, such as {example}, will be left out, because {reason}."


def _check_kind(name: str, contents: FileContents) -> None:
    if set(contents.foreign) == {Foreign.DIRECT} and not contents.layers:
        fix = f"Give a LoRA here. A whole model goes in {param_name('model_path')}"
        raise starting_error(name, f"holds whole weights, and no LoRA for this model. {fix}")
    for kind in Foreign:
        if kind in contents.foreign:
            raise starting_error(name, f"{_FOREIGN_PROBLEMS[kind]} (at {contents.foreign[kind][:200]}). {_PLAIN}")


def _check_layer(name: str, header: Header, layer: FileLayer) -> None:
    shapes = shapes_of(layer, header)
    is_alpha_valid = "alpha" not in shapes or header.tensors[layer.keys["alpha"]].size == 1
    if weight_shape(shapes) is None or not is_alpha_valid:
        raise starting_error(name, f"is damaged: the tensors of {layer.name} do not belong together. Give another file")
    dtypes = {header.tensors[key].dtype for role, key in layer.keys.items() if role != "alpha"}
    if not all(dtype.startswith(("F", "BF")) for dtype in dtypes):
        raise starting_error(name, f"is quantised to integers (at {layer.name}). Give it in fp16, bf16 or fp32")
    if layer.is_lokr and (len(layer.targets) > 1 or layer.is_swapped):
        raise starting_error(
            name,
            f"is a LoKr of the layer {layer.name}, whose rows lorapod splits or reorders. That is not possible for a "
            "Kronecker product. Give a LoRA, or a LoKr that was trained on diffusers' layers",
        )


def _check_model(
    name: str, header: Header, contents: FileContents, model: Model, expert: Expert, config: Mapping[str, Any] | None
) -> None:
    """Raise if the file is for another model. The error names that model, if lorapod has it."""
    fitting, misfits = _compare_sizes(header, contents, model, config or model.stock_config)
    if contents.layers and not (misfits or contents.unknown):
        return
    scores = {}
    for other in MODELS.values():
        others_contents = contents_of(header.tensors, other, expert if expert in other.experts else other.experts[0])
        others_fitting, _ = _compare_sizes(header, others_contents, other, other.stock_config)
        scores[other.key] = (others_fitting, len(others_contents.layers))
    best = max(scores.values())
    if not (contents.layers or contents.is_shared) and expert.name:
        noise = expert.name.replace("_", "-")
        raise starting_error(name, f"has no layers for the {noise} expert. List two files, high noise first")
    if best > (fitting, len(contents.layers)):
        keys = [key for key, score in scores.items() if score == best][:_NAMED_MODELS]
        raise starting_error(
            name,
            f"is for another model: it has the layers of {' or '.join(keys)}, but the model is {model.key}. "
            f"Change {param_name('model')}, or give a LoRA for {model.key}",
        )
    if not contents.layers:
        found = "only changes a text encoder" if contents.text_encoder and not contents.unknown else ""
        problem = found or f"has no layer of {model.title}, so it is for another model or is no LoRA"
        raise starting_error(name, f"{problem}. Give a LoRA for {model.key}")
    if misfits and config is not None:
        raise size_error(name, misfits[0], model)


def size_error(name: str, layer: FileLayer, model: Model) -> JobError:
    return starting_error(name, f"is for a model of other sizes (at {layer.name}). Give a LoRA for {model.key}")


def _compare_sizes(
    header: Header, contents: FileContents, model: Model, config: Mapping[str, Any]
) -> tuple[int, list[FileLayer]]:
    """Count the file's layers that fit the main blocks, and list those that should but do not."""
    sizes = block_layers(model, config)
    in_blocks = set(map(without_index, sizes))
    fitting = 0
    misfits = []
    for layer in contents.layers:
        shape = weight_shape(shapes_of(layer, header))
        if shape is None or without_index(layer.targets[0]) not in in_blocks:
            continue
        parts = [sizes.get(target, (0, 0)) for target in layer.targets]
        if shape == (sum(height for height, _ in parts), parts[0][1]):
            fitting += 1
        else:
            misfits.append(layer)
    return fitting, misfits


def _warnings(name: str, contents: FileContents, model: Model) -> list[str]:
    warnings = []
    for kind in contents.foreign:
        warnings.append(f"The starting LoRA {name} {_FOREIGN_PROBLEMS[kind]}. Only a stored job can resume with it.")
    if contents.text_encoder:
        warnings.append(
            f"The LoRA {name} also changes a text encoder or adds embeddings. That part is left out, because "
            "lorapod changes only the transformer. Its trigger word may be weaker."
        )
    if contents.unknown:
        warnings.append(left_out_warning(name, contents.unknown, f"{model.title} has no such linear layer"))
    if contents.repeated:
        warnings.append(left_out_warning(name, contents.repeated, "the file also has them under other names"))
    return warnings
