"""Every action, with a mocked GPU, a volume of stand-in weights and a stand-in trainer. Loads no torch."""

import hashlib
import re
from pathlib import Path

import pytest

from lorapod.models import MODELS
from tests.support import weights
from tests.support.handler import send, train, use_upstream
from tests.support.licences import LICENCES
from tests.support.media import photos

H100 = {"available": True, "name": "NVIDIA H100 80GB HBM3", "total_gb": 80, "free_gb": 79}
KEYS = """
    wan21_1b wan21_14b wan22_14b qwen_image qwen_image_edit qwen_image_edit_2509 flux_dev flux_schnell
    qwen_image_2512 qwen_image_edit_2511 zimage_turbo zimage krea2 wan22_14b_i2v flux2_klein_4b flux2_klein_9b
    flux3_klein qwen_image_21
"""


@pytest.fixture
def bundle(tmp_path):
    folder = weights.snapshot(tmp_path / "volume" / "huggingface-cache" / "hub", "Aloukik21/trainer")
    return weights.model_folder(folder / "wan22-14b", "wan22_14b")


def test_list_models():
    result = send({"action": "list_models"})
    assert result["models"] == KEYS.split() == list(result["details"])
    assert result["details"]["flux_dev"].pop("estimates").keys() == {"image"}
    assert result["details"]["flux_dev"] == {
        "title": "FLUX.1 [dev]",
        "purpose": MODELS["flux_dev"].purpose,
        "repo": "black-forest-labs/FLUX.1-dev",
        "kind": "image",
        "licence": "FLUX.1 [dev] Non-Commercial License",
        "kinds": ["image"],
        "commercial_use": "no",
        "licence_summary": "Commercial use is not allowed.",
        "gated": True,
        "defaults": {
            "network_type": "lora",
            "steps": 2000,
            "batch_size": 1,
            "learning_rate": 1e-4,
            "lora_rank": 16,
            "lora_alpha": 16,
            "save_every": 250,
            "sample_every": 250,
            "resolution": [512, 768, 1024],
            "num_frames": 1,
        },
    }


def test_list_models_has_every_licence_and_gate():
    details = send({"action": "list_models"})["details"]
    assert details.keys() == LICENCES.keys()
    for key, licence in LICENCES.items():
        assert details[key]["licence"].startswith(licence.name), key
        assert licence.words in details[key]["licence_summary"], key
        assert (details[key]["commercial_use"], details[key]["gated"]) == (licence.commercial_use, licence.gated), key


def test_list_models_has_the_quote_of_each_thing_that_a_model_learns():
    result = send({"action": "list_models"})
    key = result["proposals"]["edit"][0]
    estimates = result["details"][key]["estimates"]
    for kind, params in {"image": {}, "edit": {"control_path": "before"}}.items():
        quote = send({"action": "plan", "model": key, "params": {"gpu": estimates[kind]["gpu"], **params}})["quote"]
        assert estimates[kind]["usd"] == round(quote["usd"], 2)
    assert estimates["edit"]["usd"] > estimates["image"]["usd"]


def test_status_on_a_laptop():
    environment = send({"action": "status"})["environment"]
    assert Path(environment.pop("ai_toolkit_dir"), "run.py").is_file()
    unset = {"is_runpod_cache": False, "hf_home": "not set", "hf_token_set": False, "cache_exists": False}
    assert environment == {"gpu": {"available": False}, **unset}


def test_status_on_a_worker(gpu, bundle, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret-value")
    monkeypatch.setenv("HF_HOME", "/models")
    environment = send({"action": "status"})["environment"]
    del environment["ai_toolkit_dir"]
    assert environment == {
        "is_runpod_cache": True,
        "hf_home": "/models",
        "hf_token_set": True,
        "gpu": H100,
        "cache_exists": True,
    }


def test_plan(gpu):
    result = send({"action": "plan", "model": "flux_dev"})
    assert (result["plan"]["gpu"], result["plan"]["qtype"], result["quote"]["basis"]) == (
        H100["name"],
        None,
        "arithmetic",
    )


def test_generate_is_quoted_and_refused_without_a_gpu():
    request = {"model": "flux_dev", "params": {"prompts": ["a cat"]}}
    assert send(request | {"action": "generate"})["code"] == "gpu"
    request["params"]["gpu"] = "H100"
    assert send(request | {"action": "plan"})["quote"]["parts"]["sampling"] > 0
    assert send({"action": "status"})["loaded"] is None


def test_check_cache_and_prefetch(bundle):
    entry = {
        "model": "wan22_14b",
        "cache_repo": "Aloukik21/trainer",
        "subfolder": "wan22-14b",
        "cached": True,
        "path": str(bundle),
        "components": {name: str(bundle / name) for name in MODELS["wan22_14b"].components},
        "missing_bytes": 0,
    }
    assert send({"action": "check_cache", "model": "wan22_14b"}) == {"status": "success", "cache": entry}
    assert send({"action": "prefetch"}) == {"status": "success", "cache": entry}
    entries = send({"action": "check_cache"})["cache"]
    assert {key for key in KEYS.split() if entries[key]["cached"]} == {"wan22_14b"}
    assert entries["qwen_image"]["reason"] == "missing: transformer, vae, text_encoder, tokenizer"
    assert entries["qwen_image"]["missing_bytes"] == pytest.approx(57.8e9, rel=0.01)
    unknown = send({"action": "check_cache", "model": "sdxl"})
    assert unknown == {"status": "success", "cache": {"model": "sdxl", "cached": False, "reason": "unknown model"}}


def test_train_with_every_default_and_then_cleanup(gpu, bundle, tmp_path, monkeypatch):
    use_upstream(monkeypatch, tmp_path / "checkout")
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "3600")
    photos(tmp_path / "workspace" / "dataset", size=(512, 512))
    assert send({"action": "inspect"})["dataset"]["count"] == 2
    result = send({})
    name = result["job_name"]
    assert re.fullmatch("lora_wan22_14b_[0-9a-f]{12}", name)
    assert result["output_path"] == str(tmp_path / "workspace" / "output")
    for lora, expert in zip(result["loras"], ("high_noise", "low_noise"), strict=True):
        path = Path(result["output_path"], name, f"{name}_{expert}.safetensors")
        data = path.read_bytes()
        assert lora == {
            "path": str(path),
            "file": path.name,
            "sha256": hashlib.sha256(data).hexdigest(),
            "bytes": len(data),
            "expert": expert,
            "step": 2000,
        }
    assert [(sample["step"], sample["prompt"]) for sample in result["samples"]] == [
        (step, prompt) for step in (0, 2000) for prompt in ("picture number 0", "picture very number 1")
    ]
    facts = {"steps_done": 2000, "steps_total": 2000, "resumed_from_step": 0, "replayed": False, "warnings": []}
    assert (facts | {"finished": True, "stop_reason": "completed"}).items() <= result.items()
    assert (result["dataset"]["count"], result["plan"]["device"]) == (2, "cuda:0")
    assert (result["cost"]["gpu"], result["cost"]["usd"]) == (H100["name"], pytest.approx(result["cost"]["seconds"]))

    cleaned = send({"action": "cleanup"})
    assert cleaned.pop("freed_bytes") > 0
    assert cleaned == {"status": "success", "message": "Cleanup complete", "gpu": H100}
    assert all(Path(lora["path"]).exists() for lora in result["loras"])


def test_the_default_name_follows_the_job_id_except_in_local_runs():
    names = [send({}, job_id)["job_name"] for job_id in ("a", "a", "b", "local_test", "local_test")]
    assert names[0] == names[1]
    assert len(set(names)) == 4
    assert train(name="mine")["job_name"] == "mine"
