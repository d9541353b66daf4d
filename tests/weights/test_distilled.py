"""When Krea 2 Turbo's transformer is asked for, downloaded and counted, against a loopback Hub."""

import shutil
from pathlib import Path

import pytest

from lorapod.client import doctor
from lorapod.client.container import weights_gb
from lorapod.client.job_needs import JobNeeds
from lorapod.client.offers.hub_access import check_hub_access
from lorapod.client.services import Services
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.samples import previews_of
from lorapod.core.errors import JobError
from lorapod.models import DISTILLED, MODELS
from lorapod.run_state import fingerprint
from lorapod.weights import download_task
from tests.support.handler import send, train
from tests.support.media import photos
from tests.support.tasks import run_tasks_here, use_hub_here
from tests.support.weights import model_folder

MODEL = MODELS["krea2"]
RAW = MODEL.repo
TURBO = MODEL.distilled.repo
ON_RAW = {"config": {"sample": {"distilled": False}}}


@pytest.fixture
def hub(hub, monkeypatch):
    use_hub_here(monkeypatch, hub.url)
    run_tasks_here(monkeypatch, download_task)
    for repo in (RAW, TURBO):
        model_folder(hub.repo(repo), MODEL.key)
        (hub.repo(repo) / "model_index.json").write_text("{}")
    return hub


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, (8, 1, True)),
        ({"config": {"sample": {"sample_steps": 30, "guidance_scale": 4}}}, (8, 1, True)),  # as in upstream's files
        ({"sample_prompts": [{"prompt": "a cat", "sample_steps": 12, "guidance_scale": 4}]}, (12, 1, True)),
        (ON_RAW, (28, 5.5, False)),
        ({"model_path": "me/tuned"}, (28, 5.5, False)),
        ({"model_path": "me/tuned", "config": {"model": {"distilled_name_or_path": TURBO}}}, (8, 1, True)),
    ],
)
def test_a_preview_has_the_settings_of_the_model_that_generates_it(params, expected):
    block = merge_params(load_preset(MODEL), Params(**{"sample_prompts": ["a cat"]} | params))
    (preview,) = previews_of(MODEL, parse_process(block))
    assert (preview.steps, preview.guidance, preview.shift is not None) == expected


@pytest.mark.parametrize(("params", "is_needed"), [({}, True), (ON_RAW, False), ({"sample_prompts": []}, False)])
def test_only_the_transformer_is_downloaded_and_only_for_previews_on_it(hub, params, is_needed):
    before = send({"action": "check_cache", "model": MODEL.key, "params": params})["cache"]
    after = send({"action": "prefetch", "model": MODEL.key, "params": params})["cache"]

    raw_gb = sum(MODEL.components.values())
    assert before["missing_bytes"] == pytest.approx(1e9 * (weights_gb(MODEL) if is_needed else raw_gb))
    assert (after["cached"], DISTILLED in after["components"]) == (True, is_needed)
    from_turbo = {Path(path).parent.name for path in hub.requests if f"{TURBO}/resolve" in path}
    assert from_turbo == ({"transformer"} if is_needed else set())


def test_the_quote_counts_the_download_and_the_reading(gpu):
    def parts(params):
        return send({"action": "plan", "model": MODEL.key, "params": params})["quote"]["parts"]

    on_turbo, on_raw = parts({}), parts(ON_RAW)
    assert on_turbo["weights"] / on_raw["weights"] == pytest.approx(62 / 35.7, rel=0.02)
    assert on_turbo["previews"] > 5 * on_turbo["loading"]  # three rounds, of which the last is not undone


def test_a_token_that_lacks_only_turbo_is_told_before_anything_starts(hub):
    hub.gated[TURBO] = "another-token"

    def check(params):
        env = {"HF_ENDPOINT": hub.url}
        job = JobNeeds.of({"model": MODEL.key, "params": params}, env)
        return check_hub_access(Services(), job, env, cache=None, token_fix="Set")

    with pytest.raises(JobError, match=f"{TURBO} is gated.*sample.distilled.*Nothing was started"):
        check({})
    assert "Krea 2 Turbo is gated" in doctor.gate_problem([MODEL])
    assert check(ON_RAW) == check({"sample_prompts": []}) == []
    assert doctor.gate_problem([MODEL], Params(**ON_RAW)) is None


@pytest.mark.parametrize(
    ("key", "keys", "message"),
    [
        ("qwen_image", {"distilled_name_or_path": TURBO}, "qwen_image has no distilled model"),
        ("krea2", {"distilled_name_or_path": RAW}, "is not a distilled krea2"),
        ("krea2", {"model_kwargs": {"edit": True}}, "model_kwargs.edit is not supported"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(key, keys, message):
    result = send({"action": "plan", "model": key, "params": {"config": {"model": keys}}})
    assert message in result["error"]


def test_the_distilled_weights_are_no_part_of_the_fingerprint():
    def parts(**config):
        process = parse_process(merge_params(load_preset(MODEL), Params(config=config)))
        paths = dict.fromkeys(MODEL.gigabytes, Path("unread"))
        return fingerprint.of_settings(MODEL, process) | fingerprint.of_weights(MODEL, process.model, paths)

    assert parts() == parts(sample={"distilled": False})
    assert parts() == parts(model={"distilled_name_or_path": "me/turbo"})
    assert parts() == parts(model={"model_paths": {DISTILLED: "/turbo"}})


@pytest.mark.long
def test_a_worker_previews_on_the_trained_model_without_access_and_resumes_on_turbo_with_it(hub, tiny):
    from tests.support.families.krea2 import save_transformer

    tuned = "me/tuned"
    shutil.copytree(tiny(MODEL.key), hub.repo(tuned))
    shutil.rmtree(hub.repo(TURBO))
    save_transformer(hub.repo(TURBO), seed=1)
    config = {"model": {"distilled_name_or_path": TURBO}, "train": {"dtype": "fp32"}, "sample": {"sample_steps": 2}}
    params = {"name": "job", "dataset_path": str(photos(Path("photos"))), "resolution": 64, "config": config}
    params["model_path"] = tuned

    def previewed_on(result):
        folder = Path(result["loras"][0]["path"]).parent
        (repo,) = (repo for repo in (tuned, TURBO) if f"on `{repo}`.\n" in (folder / "README.md").read_text())
        assert f"generated on <code>{repo}</code>" in (folder / "report.html").read_text()
        assert f'from_pretrained(\n    "{TURBO}"' in (folder / "README.md").read_text()
        return repo

    hub.gated[TURBO] = "another-token"
    refused = train(MODEL.key, steps=1, **params)
    assert (refused["status"], previewed_on(refused)) == ("success", tuned)
    assert any(f"{TURBO} is gated" in warning for warning in refused["warnings"])

    del hub.gated[TURBO]
    allowed = send({"model": MODEL.key, "params": params | {"steps": 2}}, job_id="job-2")
    assert (allowed["status"], allowed["resumed_from_step"], previewed_on(allowed)) == ("success", 1, TURBO)
    assert not any("preview" in warning.lower() for warning in allowed["warnings"])
