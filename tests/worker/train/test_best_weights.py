"""Validation through the worker and a store, with the real trainer."""

import hashlib
import json

import pytest

from lorapod.formats.metrics import read_metrics
from tests.support.handler import train, use_upstream
from tests.support.media import photos
from tests.support.scores import use_scripted_trainer


@pytest.mark.long
def test_an_early_stop_is_a_finished_job_whose_best_lora_is_kept(tiny, tmp_path, monkeypatch, make_store):
    store = make_store("s3")
    disks = iter(range(9))
    params = {"name": "n", "dataset_path": str(photos(tmp_path / "data", 4)), "model_path": str(tiny("flux_dev"))}
    params |= {"store": store.url, "resolution": 64, "steps": 60, "save_every": 1, "learning_rate": 0.01}
    config = {"device": "cpu", "train": {"dtype": "fp32"}, "save": {"max_step_saves_to_keep": 1}}
    config["sample"] = {"sample_every": 1, "sample_steps": 1}
    use_scripted_trainer(monkeypatch, likeness=[0.3, 0.5, 0.7, 0.69, 0.68, 0.69, 0.6, 0.9])

    def send(patience, **more):
        monkeypatch.setenv("LORAPOD_WORKSPACE", str(tmp_path / f"disk{next(disks)}"))
        validation = {"every": 1, "patience": patience}
        result = train(**params | more, sample_prompts=["a cat"], config=config, validation=validation)
        assert result["status"] == "success", result
        for lora in result["loras"] + result["last_loras"]:
            assert hashlib.sha256(store.read(lora["file"])).hexdigest() == lora["sha256"]
        return result

    result = send(2)
    curves = read_metrics(store.read("metrics.jsonl"))
    best = 2
    assert curves["likeness"][-1] == (5, 0.69)
    assert result["finished"] is True
    assert result["stop_reason"] == "early_stop"
    assert result["steps_done"] == best + 3
    assert result["loss"]["best_step"] == best
    assert result["loss"]["best_validation"] == 1
    assert result["recommended_step"] == best
    assert {save["step"]: save["likeness"] for save in result["saves"]}.items() >= {best: 0.7, 5: 0.69}.items()
    assert [(lora["file"], lora["step"]) for lora in result["loras"]] == [(f"n_{best:09d}.safetensors", best)]
    assert [lora["file"] for lora in result["last_loras"]] == ["n.safetensors"]
    assert [sample["step"] for sample in result["samples"]] == [0, 1, 2, 3, 4, 5]
    assert result["samples"][best]["file"].encode() in store.read("README.md")
    assert len(result["dataset"]["held_out"]) == 1
    assert result["replayed"] is False
    assert json.loads(store.read("result.json"))["stop_reason"] == "early_stop"
    puts = [request.path for request in store.proxy.seen if request.method == "PUT"]
    assert sum(path.endswith("000000005.checkpoint") for path in puts) == 1
    assert result["validation"] == {"every": 1, "patience": 2, "without_improvement": 4}

    again = send(4, steps=90)  # more patience, but too little to get past the stop
    assert again["replayed"] is True
    assert again["stop_reason"] == "early_stop"
    assert again["loss"] == result["loss"]
    assert (again["recommended_step"], again["advice"]) == (best, result["advice"])
    assert "starting" not in again["timings"]
    further = send(0, steps=best + 5)
    assert further["stop_reason"] == "completed"
    assert further["loras"] == further["last_loras"]
    assert further["resumed_from_step"] == best + 3
    assert (further["recommended_step"], further["saves"][-1]["likeness"]) == (best + 5, 0.9)
    assert len(read_metrics(store.read("metrics.jsonl"))["loss"]) == best + 5


def test_another_trainer_cannot_validate(tmp_path, monkeypatch):
    use_upstream(monkeypatch, tmp_path / "peer")
    assert "params.validation needs lorapod's trainer" in train(validation=True)["error"]
