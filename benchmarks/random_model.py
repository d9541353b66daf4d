"""Writing a full-size model with random weights in diffusers' layout, in the time that the disk takes.

The transformer and the VAE are random throughout. The text encoders have their full size too, but the matrices of
their layers are zeros, which are left as holes in the files. They take as long to compute with, and no disk space.
Wan 2.2's second expert is a link to the first. So no model needs more than 45 GB.
"""

import json
import os
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import full_size, meta_encoders
from lorapod.models import Model
from lorapod.models.spec import TEXT_ENCODER_ROLES
from lorapod_trainer.model.load import empty_transformer
from tests.support.tiny import build_model

_SHARD_BYTES = 4 * 10**9
_CHUNK_VALUES = 2**22
_BF16_BYTES = 2
_ENCODER_LAYER = re.compile(r"\b(block|blocks|layers|lm_head)\.")
_OTHER_FILES_BYTES = 3e9  # the VAE, and the text encoders' embeddings


def needed_bytes(model: Model) -> float:
    """Return the most disk space that `write_model` takes."""
    return model.components["transformer"] * 1e9 + _OTHER_FILES_BYTES


def write_model(model: Model, config: Mapping[str, Any], folder: Path) -> None:
    """Write the model whose transformer has this config. Only its tokenizers are the tiny test model's."""
    build_model(model.key, folder)
    for component in model.weight_components:
        for file in (folder / component).glob("*.safetensors*"):  # a text encoder's folder may hold its tokenizer
            file.unlink()

    family = full_size.family_on(model, full_size.preset_process(model))
    first, *other_experts = model.experts
    write_diffusers_model(empty_transformer(family, config), folder / first.component)
    for expert in other_experts:
        shutil.copytree(folder / first.component, folder / expert.component, copy_function=os.link)
    write_diffusers_model(full_size.random_vae(family), folder / "vae")
    names = model.components_with(*TEXT_ENCODER_ROLES)
    for name, encoder in zip(names, meta_encoders.empty_encoders(model), strict=True):
        write_text_encoder(encoder, folder / name)


def write_diffusers_model(empty: Any, folder: Path) -> None:
    """Write random weights for a model that may be on the meta device."""
    empty.save_config(folder)
    _write_shards(dict(empty.named_parameters()), folder, "diffusion_pytorch_model", is_zero=lambda name: False)


def write_text_encoder(empty: Any, folder: Path) -> None:
    """Write an encoder whose layers add nothing, so that it returns its normalised random embeddings."""
    tensors = dict(empty.named_parameters())

    def is_zero(name: str) -> bool:
        return tensors[name].ndim > 1 and _ENCODER_LAYER.search(name) is not None

    empty.config.save_pretrained(folder)
    _write_shards(tensors, folder, "model", is_zero=is_zero)


def _write_shards(tensors: Mapping[str, Tensor], folder: Path, stem: str, is_zero: Callable[[str], bool]) -> None:
    shards = list(_split(tensors))
    names = [f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    # Generating every value would take longer than writing it, so each chunk is a random slice of these.
    noise = torch.randn(2 * _CHUNK_VALUES, generator=torch.Generator().manual_seed(0)).bfloat16()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name, shard: _write_shard(folder / name, shard, noise, is_zero), names, shards))
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _split(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if size > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor
        size += tensor.numel() * _BF16_BYTES
    yield shard


def _write_shard(path: Path, tensors: Mapping[str, Tensor], noise: Tensor, is_zero: Callable[[str], bool]) -> None:
    """Write a safetensors file directly. The library needs all tensors in memory, and leaves no holes."""
    rng = random.Random(path.name)
    with path.open("wb") as file:
        file.write(_header(tensors))
        for name, tensor in tensors.items():
            if is_zero(name):
                file.seek(tensor.numel() * _BF16_BYTES, os.SEEK_CUR)
                continue
            for chunk in _random_chunks(name, tensor, noise, rng):
                file.write(chunk.view(torch.uint8).numpy().data)
        file.truncate()  # This extends a file that ends in a hole.


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.numel() * _BF16_BYTES
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # The data must be aligned.
    return len(text).to_bytes(8, "little") + text


def _random_chunks(name: str, like: Tensor, noise: Tensor, rng: random.Random) -> Iterator[Tensor]:
    """Yield values that keep the activations near 1."""
    for start in range(0, like.numel(), _CHUNK_VALUES):
        count = min(_CHUNK_VALUES, like.numel() - start)
        values = noise.narrow(0, rng.randrange(_CHUNK_VALUES), count)
        if like.ndim > 1:
            yield values * like.shape[1:].numel() ** -0.5
        else:
            yield values * 0.02 + float(name.endswith("weight"))
