"""No library fetches or runs code from the network, even when the Hub is online and the user allows Hub kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lorapod.core.settings import Settings
from tests.support import ROOT
from tests.support.handler import train
from tests.support.media import photo, photos
from tests.support.tiny import build_captioner
from tests.support.weights import snapshot

JOB = """\
job: extension
config:
  name: cached
  process:
    - type: sd_trainer
      training_folder: out
      device: cpu
      network: {type: lora, linear: 4, linear_alpha: 4}
      datasets: [{folder_path: photos, resolution: [64]}]
      train: {steps: 1, optimizer: adamw8bit, noise_scheduler: flowmatch}
      model: {name_or_path: me/model, is_flux: true}
      sample: {sample_steps: 1, prompts: ["a cat --w 32 --h 32"]}
"""


@pytest.fixture(autouse=True)
def _user_allows_hub_kernels(hub, monkeypatch):
    for name in ("USE_HUB_KERNELS", "DIFFUSERS_TRUST_REMOTE_KERNELS", "DIFFUSERS_GGUF_CUDA_KERNELS"):
        monkeypatch.setenv(name, "1")


def cache_as(repo, folder):
    cached = snapshot(Settings.from_env().hub_cache, repo)
    cached.rmdir()
    cached.symlink_to(folder.absolute())


def captioning_error(model):
    """Caption with the Hub online, in a process whose user would answer yes to any prompt."""
    code = f"""
from lorapod_trainer.captioner import CaptionTask, write_captions
write_captions(CaptionTask(model="{model}", device="cpu", pictures=[]))
"""
    ended = subprocess.run([sys.executable, "-c", code], input="yes\n" * 5, capture_output=True, text=True)
    return ended.stderr.splitlines()[-1]


def test_run_py_makes_no_request_when_the_weights_are_cached(hub, tiny):
    cache_as("me/model", tiny("flux_dev"))
    photos(Path("photos"))
    Path("job.yaml").write_text(JOB)

    subprocess.run([sys.executable, ROOT / "ai-toolkit" / "run.py", "job.yaml"], check=True)

    assert Path("out/cached/cached.safetensors").is_file()
    assert hub.requests == []


@pytest.mark.long
def test_the_worker_makes_no_request_when_the_weights_and_the_caption_model_are_cached(hub, tiny, monkeypatch):
    cache_as("me/model", tiny("qwen_image"))
    cache_as("me/captioner", build_captioner(Path("captioner")))
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", "me/captioner")
    photo(Path("photos/a.png"))

    result = train(
        "qwen_image",
        model_path="me/model",
        dataset_path="photos",
        caption="all",
        steps=1,
        resolution=64,
        sample_prompts=[],
    )

    assert "error" not in result
    assert (Path(result["captions_path"]) / "a.txt").is_file()
    assert hub.requests == []


@pytest.mark.long
def test_a_model_whose_config_names_a_hub_kernel_does_not_fetch_it(hub):
    config = build_captioner(Path("captioner")) / "config.json"
    kernel = {"attn_implementation": "kernels-community/flash-attn2"}
    config.write_text(json.dumps(json.loads(config.read_text()) | kernel))

    error = captioning_error(config.parent)

    assert hub.requests == []
    assert "without custom code" in error


@pytest.mark.long
def test_a_caption_model_with_custom_code_is_refused_without_a_prompt(hub):
    config = Path("captioner/config.json")
    config.parent.mkdir()
    config.write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "me/code--custom.Config"}}))

    error = captioning_error(config.parent)

    assert hub.requests == []
    assert "without custom code" in error


@pytest.mark.long
def test_importing_the_trainer_is_enough_even_after_transformers(hub, tiny):
    """Benchmarks and tests use the trainer without its command line."""
    code = f"""
from transformers import T5EncoderModel
import lorapod_trainer
import bitsandbytes
print(T5EncoderModel.from_pretrained("{tiny("flux_dev")}/text_encoder_2").use_kernels)
import kernels
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert ended.stdout.split() == ["False"]
    assert "ModuleNotFoundError" in ended.stderr.splitlines()[-1]
    assert hub.requests == []
