"""Finished jobs of the toy model as a store has them, with random LoRAs. They need no trainer."""

import json
from pathlib import Path

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.core.files import sha256
from lorapod.demo import MODEL
from lorapod.formats.records import RESULT_KEY, StoredResult
from lorapod.models import MODELS
from lorapod.run_state.job_settings import settings_to_store
from tests.support.generation import random_lora


def toy_lora(name, seed=0):
    return random_lora("flux_dev", MODEL, name, seed=seed).files["transformer"]


def toy_job_files(name="toy", *, model_path=MODEL, steps=(1, 2)):
    """Return the files of a job whose trigger word is ohwx, by their keys."""
    model = MODELS["flux_dev"]
    config = {"train": {"dtype": "fp32"}}
    params = Params(model_path=str(model_path), resolution=64, trigger_word="ohwx", config=config)
    process = parse_process(merge_params(load_preset(model), params))
    files = {}
    saves = []
    for step in steps:
        path = toy_lora(f"{name}{step}", seed=step)
        key = f"{name}.safetensors" if step == steps[-1] else f"{name}_{step:09d}.safetensors"
        files[key] = path.read_bytes()
        lora = {"file": key, "sha256": sha256(path), "bytes": len(files[key]), "step": step}
        saves.append({"step": step, "loras": [lora]})
        path.unlink()
    result = StoredResult(
        status="success",
        fingerprint={"model": model.key},
        sources={},
        settings=settings_to_store(model, process, has_pairs=False, has_own_prompts=True, uses_builtin_trainer=True),
        finished=True,
        steps_done=steps[-1],
        loras=saves[-1]["loras"],
        saves=saves,
    )
    return files | {RESULT_KEY: json.dumps(result.model_dump()).encode()}


def write_toy_job(store="trained", name="toy", **options):
    """Put the job into a folder store, and return the store's path."""
    Path(store, name).mkdir(parents=True)
    for key, content in toy_job_files(name, **options).items():
        Path(store, name, key).write_bytes(content)
    return str(Path(store).absolute())
