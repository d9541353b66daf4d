"""A transformer in one safetensors file, as its header describes it: its family, its sizes and its tensors."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.core.advice import param_name
from lorapod.formats.diffusers_folder import read_config
from lorapod.formats.safetensors_header import Header, HeaderError, TensorEntry, read_header
from lorapod.models import FAMILIES, FamilySpec, Model
from lorapod.models.file_layout import MissingTensorError, Shapes

SCALES = ("weight_scale", "scale_weight")  # ComfyUI's newer and older name for what multiplies a layer's fp8 weight
# These say how ComfyUI should run a layer, and leave its weights as they are.
MARKERS = ("comfy_quant", "input_scale", "scale_input", "scaled_fp8")
_FP8 = ("F8_E4M3", "F8_E5M2")
_FLOATS = ("F32", "BF16", "F16", *_FP8)
# What an all-in-one checkpoint holds beside the transformer.
_OTHER_COMPONENTS = ("vae.", "first_stage_model.", "text_encoder", "cond_stage_model.", "conditioner.")
_ADAPTER = re.compile(r"\.(lora_(A|B|up|down)|lora\.(up|down)|lokr_\w+|hada_\w+)(\.|$)")
_PACKED_FORMATS = {"bitsandbytes__nf4": "nf4", "bitsandbytes__fp4": "fp4", "weight_scale_2": "nvfp4", "qweight": "int4"}
_OTHER_FAMILIES = {"input_blocks.": "Stable Diffusion 1, 2 or XL", "joint_blocks.": "Stable Diffusion 3"}
_GIVE_FLOATS = "Give the model's bf16, fp16 or fp8 file"
_STOCK_HEAD_WIDTH = 128  # in every family


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    spec: FamilySpec
    header: Header
    prefix: str  # of the transformer's keys, such as "model.diffusion_model."
    is_native: bool  # whether its names are the makers' own, and not diffusers'
    weights: tuple[str, ...]  # the transformer's tensors, without the prefix
    sizes: Mapping[str, Any]  # the config's values that the file shows

    def config(self, model: Model) -> dict[str, Any]:
        """Return the transformer's config. What the file does not show is as in the stock model."""
        return {**model.stock_config, **self.sizes}

    def scale_key(self, name: str) -> str | None:
        """Return the key of the tensor that multiplies one of `weights`, if there is one."""
        layer, _, kind = (self.prefix + name).rpartition(".")
        keys = [f"{layer}.{scale}" for scale in SCALES if kind == "weight"]
        return next((key for key in keys if key in self.header.tensors), None)


def transformer_config(model: Model, path: Path) -> dict[str, Any]:
    """Return the config of a transformer's folder or single file."""
    if path.is_dir():
        return read_config(path)
    return model_file(read_header(path)).config(model)


def model_file(header: Header) -> ModelFile:
    """Find the transformer in a file. Raise HeaderError unless it has a whole one that lorapod can read."""
    _check_format(header)
    spec, prefix, is_native = _find_transformer(header)
    tensors = {
        key.removeprefix(prefix): tensor
        for key, tensor in header.tensors.items()
        if key.startswith(prefix) and not key.startswith(_OTHER_COMPONENTS)
    }
    for module, title in spec.file_layout.other_models.items():
        if any(name.startswith(f"{module}.") for name in tensors):
            raise HeaderError(f"holds {title}, which lorapod cannot train. Give other weights")
    _check_quantisation(tensors)
    shapes = {name: tensor.shape for name, tensor in tensors.items() if _kind(name) not in (*SCALES, *MARKERS)}
    sizes = _read_sizes(spec, Shapes(shapes), _stored_config(header))
    return ModelFile(spec=spec, header=header, prefix=prefix, is_native=is_native, weights=tuple(shapes), sizes=sizes)


def _kind(name: str) -> str:
    return name.rpartition(".")[2]


def _check_format(header: Header) -> None:
    for key in header.tensors:
        if key.startswith(_OTHER_COMPONENTS):
            continue
        if _ADAPTER.search(key):
            raise HeaderError(
                "is a LoRA or another adapter, and not a base model. To start from it, give it as "
                f"{param_name('from_lora')}, which in a job file is network.pretrained_lora_path"
            )
        if _kind(key) in _PACKED_FORMATS:
            raise HeaderError(f"is quantised to {_PACKED_FORMATS[_kind(key)]}, which cannot be read. {_GIVE_FLOATS}")


def _find_transformer(header: Header) -> tuple[FamilySpec, str, bool]:
    """Return the family, the prefix of its keys, and whether their names are native."""
    found = []
    for spec in FAMILIES.values():
        for name, is_native in ((spec.file_layout.native_key, True), (spec.file_layout.diffusers_key, False)):
            keys = [key for key in header.tensors if name and f".{key}".endswith(f".{name}")]
            found += [(spec, key.removesuffix(name or ""), is_native) for key in keys]
    if len(found) == 1:
        return found[0]
    if found:
        raise HeaderError(f"holds {len(found)} transformers. Give a file with one")
    for module, title in _OTHER_FAMILIES.items():
        if any(module in key for key in header.tensors):
            raise HeaderError(f"holds {title}, which lorapod cannot train. Give other weights")
    raise HeaderError(
        "holds no transformer of a model that lorapod trains. It may be a text encoder, a VAE or one shard of a "
        "model. Give the diffusion model's whole file"
    )


def _check_quantisation(tensors: Mapping[str, TensorEntry]) -> None:
    """Raise unless each weight is a float, with at most a scale for the whole layer or for each of its rows."""
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        weight = tensors.get(f"{layer}.weight")
        if weight is None or not weight.shape or kind in MARKERS:
            continue
        if weight.dtype not in _FLOATS:
            raise HeaderError(
                f"is quantised to integers ({layer} is {weight.dtype}), which cannot be read. {_GIVE_FLOATS}"
            )
        if kind in SCALES:
            is_known = tensor.size == 1 or tensor.shape in ((weight.shape[0],), (weight.shape[0], 1))
            if not is_known or tensor.dtype not in _FLOATS:
                raise HeaderError(f"is quantised in blocks, as mxfp8 is, which cannot be read. {_GIVE_FLOATS}")
        elif weight.dtype in _FP8 and kind not in ("weight", "bias"):
            raise HeaderError(f"is in another fp8 format than ComfyUI's (it has {name}). Give the bf16 or fp16 file")


def _stored_config(header: Header) -> dict[str, Any]:
    """Return the transformer's config from the metadata, where ComfyUI also looks for one. Few files have it."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        config = dict(json.loads(header.metadata["config"])["transformer"])
        if "_class_name" in config:  # only diffusers' keys are of use
            return {key: value for key, value in config.items() if not key.startswith("_")}
    return {}


def _require_last_layers(spec: FamilySpec, shapes: Shapes) -> None:
    for layer in spec.file_layout.last_layers:
        native = [name for name, layers in spec.lora_names.original.items() if layers == (layer,)]
        shapes.of(*(f"{name}.weight" for name in (*native, layer)))


def _read_sizes(spec: FamilySpec, shapes: Shapes, stored: Mapping[str, Any]) -> dict[str, Any]:
    try:
        sizes = {**spec.file_layout.sizes(shapes), **stored}
        _require_last_layers(spec, shapes)
        architecture = spec.architecture(sizes)
        head_width = architecture.width // architecture.heads
    except MissingTensorError as name:
        raise HeaderError(
            f"is not a whole {spec.transformer_class}: it lacks {name}. It may be one shard of a model, a "
            "ControlNet, or a related model that lorapod cannot train. Give other weights"
        ) from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        raise HeaderError(f"has tensors whose shapes no {spec.transformer_class} has. Give other weights") from None
    if head_width != _STOCK_HEAD_WIDTH and not stored:
        raise HeaderError(
            f"has attention heads that are not {_STOCK_HEAD_WIDTH} wide, so its position encoding is unknown. Give the "
            "weights as a diffusers folder, or put the transformer's config in the file's metadata"
        )
    return sizes
