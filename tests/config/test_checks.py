"""Choosing the model that a job file is for."""

import json
from pathlib import Path

import pytest

from lorapod.config.checks import check_fit, model_of
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.core.errors import JobError
from lorapod.models import MODELS
from lorapod.models.upstream import FINE_TUNE_VARIANTS, OTHER_ARCHES, REFUSED_VARIANTS


def process(arch, weights="me/mine", fingerprint=None, **model):
    section = {"arch": arch, "name_or_path": weights, **model}
    return parse_process({"datasets": [{"folder_path": "data"}], "model": section, "fingerprint": fingerprint})


@pytest.mark.parametrize("key", MODELS)
def test_a_model_is_chosen_by_its_repo_its_variant_its_preset_or_the_worker(key):
    model = MODELS[key]
    others = " ".join(other.variant for other in MODELS.values() if other != model)
    for repo in model.repos:
        assert model_of(process(model.arch, repo.upper())) == model
    assert model_of(process(f"{model.arch}:{model.variant}", f"/{others}")) == model
    assert model_of(process(model.arch, f"/{others}", fingerprint={"model": key})) == model
    assert model_of(parse_process(load_preset(model))) == model


@pytest.mark.parametrize(
    ("arch", "weights", "key"),
    [
        ("wan21", "/tuned", "wan21_1b"),
        ("wan21", "/Wan2114B-tuned", "wan21_14b"),
        ("wan21:1b", "Wan-AI/Wan2.1-T2V-14B-Diffusers", "wan21_14b"),
        ("wan21:14B", "/tuned", "wan21_14b"),
        ("wan22_14b:t2v", "/tuned", "wan22_14b"),
        ("flux", "/tuned", "flux_dev"),
        ("flux", "/fluxschnell", "flux_schnell"),
        ("qwen_image", "/Qwen-Image-tuned", "qwen_image"),
        ("qwen_image", "/Qwen-Image-2512-tuned", "qwen_image_2512"),
        ("qwen_image", "/runs/20251201", "qwen_image"),
        ("qwen_image_edit_plus", "/tuned", "qwen_image_edit_2509"),
        ("qwen_image_edit_plus", "me/edit2511", "qwen_image_edit_2511"),
    ],
)
def test_the_choice_for_other_weights(arch, weights, key):
    assert model_of(process(arch, weights)).key == key


@pytest.mark.parametrize(
    ("folder", "config", "key"),
    [("from-2509", {"zero_cond_t": True}, "qwen_image_edit_2511"), ("like-2511", {}, "qwen_image_edit_2509")],
)
def test_a_fine_tunes_config_counts_more_than_its_path(folder, config, key):
    Path(folder, "transformer").mkdir(parents=True)
    Path(folder, "transformer/config.json").write_text(json.dumps(config))
    assert model_of(process("qwen_image_edit_plus", folder)).key == key


def test_a_variant_that_disagrees_with_the_model_never_passes_in_silence():
    model = MODELS["qwen_image"]
    with pytest.raises(JobError, match=r"model\.arch does not match qwen_image"):
        check_fit(model, process("qwen_image:2512"))
    (warning,) = check_fit(model, process("qwen_image:2512", model.repo))
    assert "names qwen_image_2512, but the weights are those of qwen_image" in warning
    assert check_fit(model, process("qwen_image", "/a-2512-b")) == []


def test_a_variant_that_is_a_fine_tune_says_what_it_is_trained_as(monkeypatch):
    monkeypatch.setitem(FINE_TUNE_VARIANTS, "flux:deschnell", "flux_dev")
    job = process("flux:deschnell", "me/de-schnell")
    assert model_of(job).key == "flux_dev"
    assert check_fit(model_of(job), job) == ["model.arch flux:deschnell is trained as a fine-tune of flux_dev."]


def test_no_model_of_the_table_is_refused_by_name():
    assert not {model.arch for model in MODELS.values()} & OTHER_ARCHES.keys()
    assert not {f"{model.arch}:{model.variant}" for model in MODELS.values()} & REFUSED_VARIANTS.keys()
