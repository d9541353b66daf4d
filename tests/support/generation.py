"""Tasks of generating on tiny models, and LoRA files for them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from lorapod.config.samples import PreviewRequest
from lorapod.formats.generation import (
    AppliedLora,
    Base,
    GenerationPlan,
    GenerationTask,
    PictureTask,
    Placement,
    suffix_for,
)
from lorapod.formats.lora_check import block_layers
from lorapod.models import MODELS

REQUEST = PreviewRequest(
    prompt="a cat",
    negative="",
    width=96,
    height=64,
    frames=1,
    fps=16,
    seed=1,
    guidance=4,
    steps=2,
    strength=1,
    controls=(),
)


def base_of(key, folder, *, tiled_shapes=(), weights=None, **placement):
    """Describe a diffusers folder as a base. By default it runs on the CPU, in fp32."""
    model = MODELS[key]
    blocks = len(model.spec.architecture(_config(folder)).blocks)
    placement = Placement(**{"device": "cpu", "dtype": "fp32", "blocks": blocks} | placement)
    weights = {name: folder / name for name in model.components} | (weights or {})
    return Base(model=key, weights=weights, plan=GenerationPlan(placement=placement, tiled_shapes=tiled_shapes))


def picture_of(name, *loras, **settings):
    request = replace(REQUEST, **settings)
    return PictureTask(request=request, loras=loras, path=Path("out", name + suffix_for(request)))


def task_of(base, *pictures, match_target_res=True):
    return GenerationTask(base=base, pictures=pictures, match_target_res=match_target_res, max_pixels=10**6)


def random_lora(key, folder, name, *, seed, rank=2, strength=1, is_lokr=False, stem="transformer.{}".format):
    """Write a file for each expert, with all layers of the main blocks. `stem` gives a layer's name in the file."""
    model = MODELS[key]
    random = np.random.default_rng(seed)
    files = {}
    for expert in model.experts:
        tensors = {}
        for layer, (height, width) in block_layers(model, _config(folder)).items():
            if is_lokr:
                shapes = {"lokr_w1": (2, 2), "lokr_w2": (height // 2, width // 2)}
            else:
                shapes = {"lora_A.weight": (rank, width), "lora_B.weight": (height, rank)}
            for role, shape in shapes.items():
                values = random.standard_normal(shape, np.float32) * 0.5 / np.sqrt(shape[1], dtype=np.float32)
                tensors[f"{stem(layer)}.{role}"] = values
        files[expert.component] = Path(f"{name}_{expert.component}.safetensors").absolute()
        safetensors.numpy.save_file(tensors, files[expert.component])
    return AppliedLora(name=name, files=files, strength=strength)


def pixels_of(picture):
    """Read a generated picture or clip as (frames, height, width, rgb)."""
    if picture.request.frames == 1:
        return np.asarray(Image.open(picture.path), dtype=int)[None]
    import av

    with av.open(str(picture.path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def _config(folder):
    return json.loads((folder / "transformer" / "config.json").read_text())
