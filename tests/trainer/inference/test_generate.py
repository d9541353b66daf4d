"""Generating from a model's files alone: no job file, dataset or optimiser."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from lorapod.config.samples import PreviewRequest
from lorapod.config.schema import ModelOptions, NetworkConfig
from lorapod.core.errors import JobError
from lorapod.formats.plan import Plan
from lorapod.models import MODELS
from lorapod_trainer.families import family_of
from lorapod_trainer.inference.generate import generate
from lorapod_trainer.model.adapters import add_adapter
from lorapod_trainer.model.adapters.lora_reader import read_adapter_file
from lorapod_trainer.model.diffusion_model import DiffusionModel
from lorapod_trainer.model.load import load_transformers
from tests.support.media import photo

MAX_PIXELS = 10**6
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


@pytest.fixture
def open_model(tiny):
    def open_model(key, lora_file=None):
        model = MODELS[key]
        paths = {component: tiny(key) / component for component in model.components}
        options = ModelOptions(match_target_res=True)
        family = family_of(model)(model, paths, options, torch.device("cpu"), torch.float32)
        plan = Plan(device="cpu", dtype="fp32")
        transformers = load_transformers(family, model.experts, plan)
        adapters = {}
        if lora_file:
            (expert,) = model.experts
            adapters[expert] = add_adapter(family, transformers[expert], NetworkConfig(), plan, torch.Generator())
            file = read_adapter_file(lora_file, model, expert, transformers[expert])
            adapters[expert].start_from(file.layers, model.spec.lora_names)
        return DiffusionModel(family, transformers, plan, adapters)

    return open_model


def pixels(model, request):
    return np.stack(generate(model, request, max_pixels=MAX_PIXELS)).astype(int)


@pytest.mark.parametrize(("key", "frames"), [("flux_dev", 1), ("wan22_14b", 5), ("qwen_image_edit_2509", 1)])
def test_a_model_generates_without_a_job(open_model, tmp_path, key, frames):
    model = open_model(key)
    request = replace(REQUEST, frames=frames)
    if MODELS[key].max_controls:
        with pytest.raises(JobError, match="ctrl_img"):
            pixels(model, request)
        request = replace(request, controls=(photo(tmp_path / "control.png", (96, 64)),))

    first = pixels(model, request)

    assert first.shape == (frames, 64, 96, 3)
    assert np.array_equal(pixels(model, request), first)
    assert not np.array_equal(pixels(model, replace(request, seed=2)), first)


def test_a_saved_lora_generates_the_last_preview_of_its_job(run, open_model):
    done = run(
        full_prompts=True,
        learning_rate=0.05,
        sample_prompts=["a cat"],
        sample={"format": "png", "width": 96, "height": 64},
        train={"skip_first_sample": True, "ema_config": {"use_ema": False}},
        save={"dtype": "fp32"},
    )
    (request,) = done.job.previews
    ((_, _, preview_file),) = done.outputs.samples()
    (lora_file,) = done.outputs.saves()[None]
    model = open_model("flux_dev", lora_file)

    with_lora = pixels(model, request)
    switched_off = pixels(model, replace(request, strength=0))

    assert np.abs(with_lora - np.asarray(Image.open(preview_file))).max() <= 1
    assert np.abs(switched_off - pixels(open_model("flux_dev"), request)).max() <= 1
    assert np.abs(with_lora - switched_off).max() > 1
