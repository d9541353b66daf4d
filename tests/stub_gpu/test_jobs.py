"""Whole jobs on the stub GPU: from a request, through the runpod SDK and the worker, to the last step."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from lorapod.core.settings import Settings
from lorapod.formats.lora_file import verified_lora
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS
from tests.support.media import moving_clips, photo, photos
from tests.support.tiny_flux import WIDTH
from tests.support.weights import snapshot

pytestmark = pytest.mark.stub_gpu

TUNED = {"compile": True, "cuda_graphs": True}
EAGER = {"compile": False, "cuda_graphs": False}
# Model, GPU, and the job file's `model` section. The slow cases come first, so that two processes end together.
CASES = [
    ("qwen_image", "4090", TUNED | {"quantize": True, "quantize_te": True, "quantized_matmul": True}),
    ("flux_dev", "h100", TUNED),
    ("wan22_14b", "5090", TUNED),
    ("zimage", "4090", TUNED),
    ("flux3_klein", "h100", TUNED),
    ("qwen_image_21", "h100", TUNED),
    ("krea2", "h100", TUNED),
    ("qwen_image_edit_2509", "h100", EAGER | {"cuda_graphs": True}),
    ("flux2_klein_4b", "4090", EAGER | {"cuda_graphs": True, "quantize_te": True}),
    ("flux_schnell", "4090", EAGER | {"quantize": True}),
    ("wan21_14b", "a100", EAGER | {"quantize": True, "layer_offloading": True}),
    ("qwen_image_edit", "a100", EAGER),
    ("qwen_image_edit_2511", "h100", EAGER | {"cuda_graphs": True}),
    ("wan22_14b_i2v", "a100", EAGER | {"cuda_graphs": True}),
    ("wan21_1b", "mig-24gb", EAGER),
]
PHOTOS = [
    ((1184, 888), "an astronaut"),
    ((1184, 888), "a cat that looks into the camera"),
    ((1024, 1024), "a cup of coffee on a table"),
    ((1024, 1024), "a rocket"),
]
GPU_NAMES = {"h100": "H100", "a100": "A100", "4090": "4090", "5090": "5090", "mig-24gb": "RTX PRO 6000"}


def write_dataset(model):
    """Write two 4:3 photos and two square ones, and return their params."""
    if model.starts_from_picture:
        return {"dataset_path": str(moving_clips(Path("clips"), count=4, size=(1024, 1024))), "num_frames": 5}
    control_folders = [f"before{slot}" for slot in range(min(model.max_controls, 2))]
    for index, (size, caption) in enumerate(PHOTOS):
        photo(Path(f"photos/{index}.jpg"), size, index, caption)
        for folder in control_folders:
            photo(Path(f"{folder}/{index}.jpg"), size, index + 1)
    if control_folders:  # An edit model's captions are instructions, which the captioner cannot write.
        return {"dataset_path": "photos", "control_path": control_folders}
    Path("photos/0.txt").unlink()
    return {"dataset_path": "photos", "caption": "missing"}


def write_adapter():
    """Write a stand-in for FLUX.1 [schnell]'s training adapter, and return its path."""
    layer = "transformer.transformer_blocks.0.attn.to_q"
    down = np.ones((2, WIDTH), np.float32)
    tensors = {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": down.T.copy()}
    Path("adapter").mkdir()
    safetensors.numpy.save_file(tensors, "adapter/pytorch_lora_weights.safetensors")
    return "adapter"


def previews_out_of_memory(warnings):
    """Return these warnings by their steps. A plan can leave room for training, and not quite for a preview."""
    matches = (re.match(r"Preview 1 at step (\d+) failed \(OutOfMemoryError", warning) for warning in warnings)
    return {int(match[1]): match.string for match in matches if match}


def assert_finished(output, model, steps):
    assert (output["status"], output["stop_reason"], output["steps_done"]) == ("success", "completed", steps)
    assert len(output["loras"]) == len(model.experts)
    for lora in output["loras"]:
        assert verified_lora(Path(lora["path"]))
    assert steps in {sample["step"] for sample in output["samples"]} | previews_out_of_memory(output["warnings"]).keys()
    assert all(Path(sample["path"]).is_file() for sample in output["samples"])


@pytest.mark.parametrize(("key", "gpu", "options"), CASES, ids=[f"{key}-{gpu}" for key, gpu, _ in CASES])
def test_a_job_finishes_and_then_resumes_with_less_memory(
    key, gpu, options, deep_tiny, tiny_captioner, send_to_worker, monkeypatch
):
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", str(tiny_captioner))
    model = MODELS[key]
    params = write_dataset(model) | {
        "name": "job",
        "model_path": str(deep_tiny(key)),
        "store": str(Path("store").absolute()),
        "resolution": [512, 1024],
        "batch_size": 2,
        "save_every": 2,
        "sample_prompts": ["a cat"],
        "config": {
            "model": {"assistant_lora_path": write_adapter() if key == "flux_schnell" else "", **options},
            "train": {"switch_boundary_every": 1} if len(model.experts) > 1 else {},
            "sample": {"sample_steps": 2, "width": 128, "height": 128},
        },
    }
    if model.distilled:
        params["config"]["model"]["distilled_name_or_path"] = params["model_path"]

    first = send_to_worker(gpu, {"model": key, "params": params | {"steps": 4}})

    assert_finished(first, model, steps=4)
    assert first["warnings"] == []
    assert GPU_NAMES[gpu] in first["plan"]["gpu"]
    assert first["plan"]["compile"] == options["compile"]
    assert {bucket["cuda_graph"] for bucket in first["plan"]["buckets"]} == {options["cuda_graphs"]}
    assert first["plan"]["attention"] not in (None, first["plan"]["spare_attention"])
    if options["compile"]:  # Another process has compiled everything, while the trainer was starting.
        assert "Compiled graphs: 0 new" in Path("store/job/log.txt").read_text()
    if "caption" in params:
        assert Path(first["captions_path"], "0.txt").read_text().strip()
    assert list(Path("store/job").glob("job_000000002*.safetensors"))

    if options["compile"]:  # Each leaner plan would be compiled again, which is slow.
        params["config"]["model"] |= EAGER
    usable_bytes = round(0.65 * first["peak_memory_bytes"])
    second = send_to_worker(gpu, {"model": key, "params": params | {"steps": 8}}, usable_bytes)

    assert_finished(second, model, steps=8)
    assert second["resumed_from_step"] == 4
    warnings = second["warnings"]
    assert warnings[0].startswith("Memory ran out")
    # The job continues without CUDA graphs if a leaner plan has no room for them, or if a capture runs out of memory.
    expected = ("Memory ran out", "model.cuda_graphs is not used", "A CUDA graph could not be made")
    expected += tuple(previews_out_of_memory(warnings).values())
    assert all(warning.startswith(expected) for warning in warnings), warnings
    assert second["plan"]["estimated_peak_bytes"]["training"] < first["plan"]["estimated_peak_bytes"]["training"]


def test_a_job_whose_weights_are_cached_makes_no_request(hub, tiny, tiny_captioner, send_to_worker, monkeypatch):
    """The Hub is online here. adamw8bit makes the trainer import bitsandbytes, which also looks for Hub kernels."""
    for repo, folder in {"me/model": tiny("flux_dev"), "me/captioner": tiny_captioner}.items():
        cached = snapshot(Settings.from_env().hub_cache, repo)
        cached.rmdir()
        cached.symlink_to(folder)
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", "me/captioner")
    params = {
        "model_path": "me/model",
        "dataset_path": str(photos(Path("photos"), count=1)),
        "store": str(Path("store").absolute()),
        "caption": "all",
        "resolution": 64,
        "steps": 2,
        "lora_rank": 64,  # bitsandbytes keeps smaller tensors in 32 bits.
        "config": {"train": {"optimizer": "adamw8bit"}, "sample": {"sample_steps": 2}, "model": EAGER},
    }

    output = send_to_worker("h100", {"model": "flux_dev", "params": params})

    assert_finished(output, MODELS["flux_dev"], steps=2)
    assert output["plan"]["device"] == "cuda:0"
    assert hub.requests == []


def test_a_mig_slice_is_planned_with_its_own_memory(send_to_worker):
    plan = send_to_worker("mig-24gb", {"action": "plan", "model": "flux_dev"})["plan"]

    assert 16 * GIB < plan["budget_bytes"] < 24 * GIB
    assert max(plan["estimated_peak_bytes"].values()) <= plan["budget_bytes"]
