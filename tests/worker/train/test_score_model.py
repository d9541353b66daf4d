"""The image encoder's download, from a Hub on loopback."""

import shutil
from pathlib import Path

import pytest

from lorapod.core.settings import SCORE_MODEL, Settings
from lorapod.formats.metrics import read_metrics
from lorapod.weights.resolve import score_model_part
from tests.support import ROOT
from tests.support.handler import send, train
from tests.support.media import photos
from tests.support.weights import component

_WAIT_FOR_THE_ENCODER = """
import time
from lorapod.core.settings import SCORE_MODEL, Settings
from lorapod.weights.resolve import score_model_part
while not score_model_part(Settings.from_env(), SCORE_MODEL).find():
    time.sleep(0.1)
"""


@pytest.fixture
def params(hub, tiny, monkeypatch):
    monkeypatch.setenv("LORAPOD_SCORE_MODEL", SCORE_MODEL)
    config = {"train": {"dtype": "fp32"}, "sample": {"sample_steps": 1}}
    paths = {"dataset_path": str(photos(Path("photos"))), "model_path": str(tiny("flux_dev"))}
    return {"name": "n", "steps": 2, "resolution": 64, "config": config, **paths}


@pytest.mark.long
def test_a_job_downloads_the_encoder_and_stores_its_last_scores(hub, params, dinov2, make_store, monkeypatch):
    folder = Path("patient").absolute()  # the real trainer does not wait for the download
    folder.mkdir()
    (folder / "lorapod_trainer").symlink_to(ROOT / "ai-toolkit" / "lorapod_trainer")
    (folder / "run.py").write_text(_WAIT_FOR_THE_ENCODER + (ROOT / "ai-toolkit" / "run.py").read_text())
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(folder))
    shutil.copytree(dinov2, hub.repo(SCORE_MODEL), dirs_exist_ok=True)
    store = make_store("folder")
    result = train(store=store.url, **params)
    assert not [warning for warning in result["warnings"] if "scored" in warning]
    assert [step for step, _ in read_metrics(store.read("metrics.jsonl"))["drift"]] == [0, 2]


@pytest.mark.long_but("refused")
@pytest.mark.parametrize("fault", ["refused", "offline"])
def test_without_the_encoder_a_job_finishes_with_one_warning(hub, params, monkeypatch, fault):
    component(hub.repo(SCORE_MODEL), "text_encoder")
    hub.gated[SCORE_MODEL] = "another-token"
    if fault == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = train(validation=True, **params | {"dataset_path": str(photos(Path("four"), 4))})
    (warning,) = (warning for warning in result["warnings"] if "not scored" in warning)
    assert result["finished"] and SCORE_MODEL in warning
    assert result["loras"] == result["last_loras"]


@pytest.mark.long
@pytest.mark.parametrize("shard", [False, True])
def test_two_processes_score_as_one_does(params, scoring, shard):
    def scores(name, **config):
        more = {"name": name, "batch_size": 2, "sample_every": 1, "validation": True}
        more |= {"dataset_path": str(photos(Path("four"), 4)), "config": params["config"] | config}
        result = train(**params | more)
        assert result["plan"]["processes"] == config["num_processes"]
        curves = read_metrics(Path(result["loras"][0]["path"]).with_name("metrics.jsonl").read_bytes())
        return [value for name in ("likeness", "drift") for _, value in curves[name]]

    assert scores("two", num_processes=2, model={"shard": shard}) == pytest.approx(
        scores("one", num_processes=1), abs=0.01
    )


def test_prefetch_gets_the_encoder_and_does_without_it(hub, params):
    request = {"action": "prefetch", "model": "flux_dev", "params": {"model_path": params["model_path"]}}
    assert send(request)["cache"]["cached"]
    component(hub.repo(SCORE_MODEL), "text_encoder")
    send(request)
    assert score_model_part(Settings.from_env(), SCORE_MODEL).find()


def test_the_quote_counts_the_scoring(monkeypatch):
    def seconds():
        return send({"action": "plan", "model": "flux_dev", "params": {"gpu": "H100"}})["quote"]["seconds"]

    without = seconds()
    monkeypatch.delenv("LORAPOD_SCORE_MODEL")
    assert without < seconds() <= 1.02 * without
