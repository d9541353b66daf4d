"""Folders with the files of a model and a few bytes of weights, for tests that never load them."""

import json

import numpy as np
import safetensors.numpy

from lorapod.models import MODELS

COMMIT = "c" * 40


def tensor_file(path, size=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({"weight": np.ones(size, np.uint8)}, path)
    return path


def component(folder, name, class_name="Model", size=4):
    folder.mkdir(parents=True, exist_ok=True)
    if name == "scheduler":
        (folder / "scheduler_config.json").write_text("{}")
    elif name.startswith(("tokenizer", "processor")):
        for file in ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json"):
            (folder / file).write_text("{}")
    else:
        (folder / "config.json").write_text(json.dumps({"_class_name": class_name}))
        stem = "model" if name.startswith("text") else "diffusion_pytorch_model"
        shards = {f"w{n}": tensor_file(folder / f"{stem}-0000{n}-of-00002.safetensors", size).name for n in (1, 2)}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def model_folder(folder, key, only=None, size=4):
    for name in only or (*MODELS[key].components, "scheduler"):
        component(folder / name, name, MODELS[key].transformer_class, size)
        if MODELS[key].spec.roles.get(name) == "text_encoder_with_processor":
            component(folder / name, "processor")
    return folder


def snapshot(cache, repo, commit=COMMIT):
    """Where a Hub cache keeps the repo's main branch."""
    root = cache / f"models--{repo.replace('/', '--')}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    return root / "snapshots" / commit
