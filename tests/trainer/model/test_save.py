import dataclasses
import hashlib
import json
import re
import shutil

import pytest
import safetensors.torch
import torch

from lorapod.core.errors import JobError
from lorapod.formats.lora_file import verified_lora
from lorapod.models import MODELS
from lorapod_trainer.model.adapters.save import file_metadata
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import loop
from tests.support import stock
from tests.support.families import reference_for


@pytest.mark.parametrize("alpha", [4, 10])
@pytest.mark.parametrize("key", MODELS)
def test_the_stock_loader_takes_every_key_and_reproduces_the_trained_output(load, tiny, key, alpha):
    model = MODELS[key]
    parts = load(key, lora_rank=4, lora_alpha=alpha, learning_rate=0.05, save={"dtype": "fp32"})
    assert loop.train(parts.job, parts, Reporter(lambda event: None))
    reference = reference_for(model)
    pipeline = reference.load_pipeline(tiny(key))
    for index, expert in enumerate(model.experts):
        batch = parts.batches.at(2 * index)
        assert batch.expert == expert
        _, given = stock.first_call(parts.denoiser.transformers, lambda batch=batch: parts.stepper.loss(batch))
        stock_transformer = getattr(pipeline, expert.component)
        path = parts.job.outputs.lora(expert)
        with torch.no_grad():
            before = stock_transformer(**given)[0]
            pipeline.load_lora_weights(path, **({"load_into_transformer_2": True} if index else {}))
            with parts.stepper.released_weights():
                trained = parts.denoiser.transformers[expert](**given)[0]
            torch.testing.assert_close(stock_transformer(**given)[0], trained, atol=1e-4, rtol=1e-4)
        assert (trained[0] - before[0]).abs().max() > 0.01

        saved = safetensors.torch.load_file(path)
        loaded = [parameter for name, parameter in stock_transformer.named_parameters() if "lora_" in name]
        assert sorted(t.sum().item() for t in loaded) == sorted(t.sum().item() for t in saved.values())
        assert all(re.fullmatch(rf"{reference.stem}\.lora_[AB]\.weight", name) for name in saved)


@pytest.mark.long_but("flux_schnell", "wan21_14b", "qwen_image")
@pytest.mark.parametrize("key", MODELS)
def test_each_preset_trains_in_bf16_to_a_lora_with_a_before_and_an_after(run, key):
    done = run(key, train={"dtype": "bf16"}, sample_prompts=None)
    assert done.finished
    assert done.warnings == []
    for expert in MODELS[key].experts:
        verified_lora(done.outputs.lora(expert))
        assert {t.dtype for t in safetensors.torch.load_file(done.outputs.lora(expert)).values()} == {torch.float16}
    suffix = ".webp" if MODELS[key].starts_from_picture else ".jpg"
    assert [(step, index, path.suffix) for step, index, path in done.outputs.samples()] == [
        (step, index, suffix) for step in (0, 4) for index in (0, 1)
    ]


def test_periodic_saves_are_pruned_in_pairs(run):
    done = run("wan22_14b", name="w", steps=7, save_every=2, save={"max_step_saves_to_keep": 2})
    assert sorted(path.name for path in done.outputs.folder.iterdir()) == ["config.yaml", "metrics.jsonl", "resume"] + [
        f"w{step}_{expert}_noise.safetensors" for step in ("_000000004", "_000000006", "") for expert in ("high", "low")
    ]


def test_metadata(run):
    path = run(name="mine", trigger_word="ohwx", steps=5, save={"dtype": "bf16"}).outputs.saves()[None][0]
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        assert file.get_tensor(file.keys()[0]).dtype == torch.bfloat16
    data = path.read_bytes()
    assert metadata["sshs_model_hash"] == hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
    assert json.loads(metadata["training_info"]) == {"step": 5, "epoch": 2}
    assert json.loads(metadata["ss_tag_frequency"]) == {"1_ohwx": {"ohwx": 1}}
    assert json.loads(metadata["software"])["name"] == "lorapod"
    plain = {"format": "pt", "lorapod_format": "1", "ss_output_name": "mine", "ss_base_model_version": "flux.1"}
    assert plain.items() <= metadata.items()
    assert {key.removeprefix("modelspec."): value for key, value in metadata.items() if "modelspec." in key} == {
        "sai_model_spec": "1.0.1",
        "architecture": "flux-1-dev/lora",
        "implementation": "diffusers",
        "title": "mine",
        "resolution": "64x64",
        "license": "FLUX.1 [dev] Non-Commercial License",
        "trigger_phrase": "ohwx",
        "hash_sha256": f"0x{metadata['sshs_model_hash']}",
    }
    kohya = {"ss_steps": "5", "ss_epoch": "2", "ss_num_train_images": "2", "ss_resolution": "(64, 64)"}
    assert kohya.items() <= metadata.items()
    assert json.loads(metadata["ss_bucket_info"]) == {"buckets": {"0": {"resolution": [64, 64], "count": 2}}}


def test_metadata_is_the_same_wherever_and_however_far_a_job_runs(make_job, tiny, tmp_path):
    copy = shutil.copytree(tiny("flux_dev"), tmp_path / "copy")
    first = file_metadata(make_job(name="n", lora_alpha=10), 2, 1)
    assert first == file_metadata(
        make_job(name="n", lora_alpha=10, steps=9, model_path=str(copy), output_path="o"), 2, 1
    )
    assert (first["ss_network_dim"], first["ss_network_alpha"]) == ("4", "4")  # the file's scale is 1
    assert "number" not in str(first)  # of the captions
    assert "ss_sd_model_name" not in first
    job = make_job("wan22_14b")
    weights = job.process.model.model_copy(update={"name_or_path": job.model.repo})
    stock_job = dataclasses.replace(job, process=job.process.model_copy(update={"model": weights}))
    assert file_metadata(stock_job, 2, 1)["ss_sd_model_name"] == "Wan-AI/Wan2.2-T2V-A14B-Diffusers"


def test_weights_too_large_for_fp16_are_not_saved(load):
    parts = load(train={"ema_config": {"use_ema": False}})
    parts.denoiser.parameters()[1].data.fill_(1e6)
    parts.saver.save(parts.history)
    with pytest.raises(JobError, match="NaN or infinite"):
        parts.saver.wait()
    assert parts.job.outputs.keys() == []
