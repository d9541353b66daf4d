"""Real pictures through the real handler."""

import base64
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from lorapod.data.media import video
from lorapod.demo import MODEL as TOY
from lorapod.demo.request import write_demo
from tests.support.families.krea2 import save_transformer
from tests.support.generation import random_lora
from tests.support.media import photo


def distance(image, other):
    return np.abs(np.asarray(Image.open(image["path"]), int) - np.asarray(other, int)).max()


def stock_picture(pipeline, image, **options):
    options |= {"width": image["width"], "height": image["height"], "num_inference_steps": image["sample_steps"]}
    return pipeline(image["prompt"], generator=torch.Generator().manual_seed(image["seed"]), **options).images[0]


def test_a_warm_worker_gives_the_stock_pipelines_picture_for_each_lora(worker, stored_jobs):
    store = stored_jobs("folder")
    other = random_lora("flux_dev", TOY, "other", seed=1).files["transformer"]
    by_file = worker.generate(loras=str(other), strength=0.7, sample_steps=4)
    refused = worker.generate(loras=str(photo(Path("a.png"))))
    by_name = worker.generate(name="finished", store=store.url, prompts=["[trigger] on ice"], model_path=str(TOY))

    assert (refused["code"], by_name["was_loaded"]) == ("invalid_request", True)
    pipeline = diffusers.FluxPipeline.from_pretrained(TOY, dtype=torch.float32)
    pipeline.load_lora_weights(other, adapter_name="file")
    pipeline.load_lora_weights(store.folder / "finished" / "finished.safetensors", adapter_name="job")
    for adapter, result in {"file": by_file, "job": by_name}.items():
        (image,) = result["images"]
        pipeline.set_adapters([adapter], [image["strength"]])
        assert distance(image, stock_picture(pipeline, image, guidance_scale=4, max_sequence_length=12)) <= 1


@pytest.mark.long
def test_each_save_of_a_job_on_s3_gives_its_own_preview(worker, make_store):
    store = make_store("s3")
    request = write_demo(Path())
    request["params"] |= {"name": "n", "store": store.url, "steps": 6, "sample_every": 3, "batch_size": 2}
    request["params"]["sample_prompts"] = ["[trigger] on sand"]
    trained = worker.send(request)

    result = worker.generate(name="n", store=store.url, step=[3, 6], seed=42, prompts=["[trigger] on sand"])

    previews = {sample["step"]: Image.open(sample["path"]) for sample in trained["samples"]}
    assert [distance(image, previews[image["step"]]) <= 1 for image in result["images"]] == [True, True]
    assert distance(result["images"][0], previews[6]) > 2
    assert not any("generate action" in warning for warning in worker.send(request)["warnings"])
    request["params"]["sample_prompts"] = ["a new prompt"]
    assert any("generate action" in warning for warning in worker.send(request)["warnings"])
    assert store.read(result["images"][0]["file"])


@pytest.mark.long
def test_an_edit_depends_on_its_control(worker, tiny):
    files = [photo(Path(f"{number}.png"), (96, 64), which=number) for number in range(2)]
    inline = f"data:image/png;base64,{base64.b64encode(files[0].read_bytes()).decode()}"
    prompts = [{"prompt": "a cat", "ctrl_img": control} for control in (*map(str, files), inline)]
    model = {"model": "qwen_image_edit", "model_path": str(tiny("qwen_image_edit"))}
    first, second, same = worker.generate(prompts=prompts, width=None, sample_steps=2, **model)["images"]
    assert (first["width"], first["height"]) == (96, 64)
    assert distance(first, Image.open(same["path"])) == 0 < distance(first, Image.open(second["path"]))


@pytest.mark.long
def test_a_clip_uses_both_files_of_a_pair(worker, tiny):
    folder = tiny("wan22_14b")
    pair = random_lora("wan22_14b", folder, "pair", seed=1).files
    high = pair["transformer"].rename("a_high_noise.safetensors")
    pair["transformer_2"].rename("a_low_noise.safetensors")
    shutil.copy(high, "same.safetensors")
    params = {"model": "wan22_14b", "model_path": str(folder), "num_frames": 5, "sample_steps": 4, "seed": 1}

    results = [worker.generate(loras=source, **params) for source in (str(high), "same.safetensors")]

    clips = [np.stack(list(video.read_frames(Path(result["images"][0]["path"]), range(5)))) for result in results]
    assert clips[0].shape == (5, 64, 64, 3)
    assert (clips[0] != clips[1]).any()
    assert Image.open(results[0]["sheet"]["path"]).width > 3 * 64


@pytest.mark.long
def test_krea_generates_on_its_sibling_and_needs_no_base_transformer(worker, tiny, tmp_path):
    base = shutil.copytree(tiny("krea2"), tmp_path / "base")
    turbo = save_transformer(tmp_path / "turbo" / "transformer", seed=1)
    for weights in (base / "transformer").glob("*.safetensors"):
        weights.unlink()
    config = {"train": {"dtype": "fp32"}, "model": {"distilled_name_or_path": str(turbo.parent)}}

    result = worker.generate(model="krea2", model_path=str(base), config=config)

    (image,) = result["images"]
    assert (result["distilled"], image["sample_steps"]) == (True, 8)
    transformer = diffusers.Krea2Transformer2DModel.from_pretrained(turbo)
    pipeline = diffusers.Krea2Pipeline.from_pretrained(
        tiny("krea2"), transformer=transformer, is_distilled=True, dtype=torch.float32
    )
    assert distance(image, stock_picture(pipeline, image, guidance_scale=0)) <= 1
    assert json.loads(Image.open(image["path"]).info["lorapod"])["seed"] == image["seed"]
    assert worker.generate(model="krea2", model_path=str(base), config=config, distilled=False)["code"] == "weights"
