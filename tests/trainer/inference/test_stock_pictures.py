"""For the same seed, the engine gives the picture of the stock pipeline with the same LoRAs."""

from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from lorapod.models import MODELS
from lorapod_trainer.families import family_of
from lorapod_trainer.inference import engine
from lorapod_trainer.inference.engine import Engine
from lorapod_trainer.runtime.reporter import Reporter
from tests.support import stock
from tests.support.controls import shrink_controls
from tests.support.families import reference_for
from tests.support.families.krea2 import save_transformer
from tests.support.generation import base_of, picture_of, random_lora, task_of
from tests.support.media import photo

SIDE = 64
CASES = [*MODELS, *(f"{key}+edit" for key, model in MODELS.items() if model.controls and not model.needs_controls)]


@pytest.fixture
def reference(case, monkeypatch):
    key, _, edit = case.partition("+")
    reference = reference_for(MODELS[key])
    if edit:
        reference.controls = 2
    shrink_controls(monkeypatch, reference, SIDE)
    return reference


def settings_for(reference):
    model = reference.model
    count = 1 if model.starts_from_picture else min(2, reference.controls)
    size = (SIDE, SIDE) if count else (96, SIDE)
    controls = tuple(photo(Path(f"control{n}.png"), size, which=n) for n in range(count))
    frames = 5 if model.kind == "video" else 1
    return {"width": size[0], "height": size[1], "frames": frames, "controls": controls, "seed": 7, "steps": 4}


def stock_loras(model, folder, *strengths):
    """Write LoRAs of different ranks, with the keys that lorapod's own files have."""
    stem = family_of(model)(model, {}, None, None, None).lora_stem
    return [
        random_lora(model.key, folder, f"lora{n}", seed=n, rank=2 + n, strength=strength, stem=stem)
        for n, strength in enumerate(strengths)
    ]


def generated_frames(task):
    """Run the task, and return its frames as they were before a clip's compression."""
    with mock.patch.object(engine, "write_picture", wraps=engine.write_picture) as write:
        Engine(task.base, Reporter(lambda event: None)).run(task)
    return {call.args[0].path: np.stack(call.args[3]).astype(int) for call in write.call_args_list}


def load_loras(pipeline, loras):
    for lora in loras:
        for component, path in lora.files.items():
            second = {"load_into_transformer_2": True} if component == "transformer_2" else {}
            pipeline.load_lora_weights(path, adapter_name=lora.name, **second)


def stock_call(reference, pipeline, request):
    controls = [Image.open(path) for path in request.controls]
    options = reference.call_options((request.width, request.height), request.frames, controls, request.guidance)
    generator = torch.Generator("cpu").manual_seed(request.seed)
    options |= {"num_inference_steps": request.steps, "generator": generator, "output_type": "pil"}
    return reference.generate(pipeline, prompt=request.prompt, **options)[0]


def stock_frames(reference, pipeline, picture):
    pipeline.set_adapters([lora.name for lora in picture.loras], list(map(picture.strength_of, picture.loras)))
    output = stock_call(reference, pipeline, picture.request)
    frames = [frame.convert("RGBA") for frame in (output if isinstance(output, list) else [output])]
    on_white = [Image.alpha_composite(Image.new("RGBA", frame.size, "white"), frame) for frame in frames]
    return np.stack(on_white)[..., :3].astype(int)


@pytest.mark.long_but("flux_dev", "wan22_14b_i2v")
@pytest.mark.parametrize("case", CASES)
def test_one_lora_and_two_stacked_ones_give_the_stock_pipelines_pictures(tiny, reference):
    model = reference.model
    folder = tiny(model.key)
    first, second = stock_loras(model, folder, 1, -0.5)
    settings = settings_for(reference)
    alone = picture_of("alone", first, **settings)
    stacked = picture_of("stacked", first, second, strength=0.6, **settings)

    frames = generated_frames(
        task_of(base_of(model.key, folder), alone, stacked, match_target_res=reference.matches_target)
    )

    pipeline = reference.load_pipeline(folder)
    reference.use_preview_schedule(pipeline)
    load_loras(pipeline, [first, second])
    for picture in (alone, stacked):
        assert np.abs(frames[picture.path] - stock_frames(reference, pipeline, picture)).max() <= 1
    assert np.abs(frames[alone.path] - frames[stacked.path]).max() > 2


@pytest.mark.long_but("flux_schnell", "zimage")
@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_stock_pipelines_noise_in_bf16(tiny, reference):
    """Some pipelines draw it in bf16, and others in fp32. torch does not promise that one is the other, rounded."""
    model = reference.model
    picture = picture_of("a", **settings_for(reference))
    task = task_of(
        base_of(model.key, tiny(model.key), dtype="bf16"), picture, match_target_res=reference.matches_target
    )
    own = Engine(task.base, Reporter(lambda event: None))
    pipeline = reference.load_pipeline(tiny(model.key), torch.bfloat16)
    reference.use_preview_schedule(pipeline)

    _, given = stock.first_call({"own": own._loaded_model().transformers[model.experts[0]]}, lambda: own.run(task))
    _, expected = stock.first_call(
        {"stock": pipeline.transformer}, lambda: stock_call(reference, pipeline, picture.request)
    )

    noise, expected_noise = (call[reference.noisy_argument][0] for call in (given, expected))
    torch.testing.assert_close(noise, expected_noise, atol=0.03 if picture.request.controls else 0, rtol=0)


@pytest.mark.long
def test_the_distilled_sibling_gives_its_stock_pipelines_picture(tiny, tmp_path):
    model = MODELS["krea2"]
    turbo = save_transformer(tmp_path / "turbo", seed=1)
    (lora,) = stock_loras(model, tiny("krea2"), 0.8)
    distilled = model.distilled
    picture = picture_of("a", lora, steps=distilled.steps, guidance=distilled.guidance, shift=distilled.shift)

    frames = generated_frames(task_of(base_of("krea2", tiny("krea2"), weights={"transformer": turbo}), picture))

    transformer = diffusers.Krea2Transformer2DModel.from_pretrained(turbo)
    pipeline = diffusers.Krea2Pipeline.from_pretrained(
        tiny("krea2"), transformer=transformer, is_distilled=True, dtype=torch.float32
    )
    load_loras(pipeline, [lora])
    assert np.abs(frames[picture.path] - stock_frames(reference_for(model), pipeline, picture)).max() <= 1
