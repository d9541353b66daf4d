import shutil
from types import SimpleNamespace

import pytest

from lorapod.client import Client
from lorapod.models import MODELS
from tests.support.hub import READ_TOKEN, WRITE_TOKEN
from tests.support.licences import LICENCES
from tests.support.terminal import cli_json, run_cli

FLUX = "black-forest-labs/FLUX.1-dev"
pytestmark = pytest.mark.parametrize("laptop", ["hf"], indirect=True)


@pytest.fixture(autouse=True)
def _flux_is_gated(laptop):
    hub = laptop.store.hub
    hub.repo(FLUX).mkdir(parents=True)
    (hub.repo(FLUX) / "model_index.json").write_text("{}")
    hub.gated[FLUX] = WRITE_TOKEN


def failures(**where):
    return {check.name: check.text for check in Client().check({"model": "flux_dev"}, **where) if check.state != "ok"}


def test_a_sound_set_up_passes_and_nothing_is_made(laptop):
    answer = cli_json("doctor", "--model", "flux_dev", "--pod", "H100")

    names = ["RunPod key", "Image", "Hugging Face token", "Model access", "Licence", "Store", "Disk"]
    assert {check["name"]: check["state"] for check in answer["checks"]} == dict.fromkeys(names, "ok")
    assert not laptop.store.hub.repo("me").exists()


def test_each_fault_comes_with_its_fix(laptop, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "wrong-key")
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    monkeypatch.delenv("LORAPOD_IMAGE")
    said = run_cli("doctor", "--model", "flux_dev", "--pod", "H100", code=1).stdout
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))

    fixes = {"RunPod key": "Set RUNPOD_API_KEY", "Model access": "Accept its terms"}
    fixes |= {"Store": "a token with write access", "Disk": "Free some"}
    found = failures(pod="H100")
    assert {name: fix in found[name] for name, fix in fixes.items()} == dict.fromkeys(found, True)
    assert said.count("failed") == 3


def test_each_model_has_its_licence_and_its_gate(laptop):
    hub = laptop.store.hub
    gated_keys = [key for key in MODELS if LICENCES[key].gated]
    for repo in [*(MODELS[key].repo for key in gated_keys), "krea/Krea-2-Turbo"]:
        hub.repo(repo).mkdir(parents=True, exist_ok=True)
        hub.gated[repo] = "someone-else"

    for key in MODELS:
        checks = {check.name: check for check in Client().check({"model": key}, pod="H100")}
        assert checks["Licence"].text.startswith(LICENCES[key].name), key
        assert LICENCES[key].words in checks["Licence"].text, key
        assert (checks["Model access"].state == "failed") == LICENCES[key].gated, key
        assert (MODELS[key].repo in checks["Model access"].text) == LICENCES[key].gated, key

    with_no_model = {check.name: check for check in Client().check({})}
    assert "Licence" not in with_no_model
    assert with_no_model["Model access"].state == "warning"
    assert f": {', '.join(gated_keys)}." in with_no_model["Model access"].text


def test_a_public_store_fails_as_it_does_in_train(laptop):
    laptop.store.make_public()

    assert "Anyone can read the store" in failures(pod="H100")["Store"]


def test_a_job_here_needs_a_gpu(laptop, request):
    assert "--pod auto or --endpoint ID" in failures()["GPU"]
    request.getfixturevalue("gpu")
    assert "GPU" not in failures()


def test_an_endpoint_that_cannot_write_the_store_is_found(laptop):
    assert failures(endpoint="abc123") == {}
    laptop.endpoint.settings["env"] = {}
    assert "lorapod deploy --endpoint abc123" in failures(endpoint="abc123")["Store"]
