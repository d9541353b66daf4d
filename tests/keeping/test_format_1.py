"""tests/fixtures/format-1 is a finished job as format 1 stored it, with its pictures. Never make it again."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from lorapod import fingerprint
from lorapod.checkpoint import read_checkpoint
from tests.support import ROOT
from tests.support.handler import send


@pytest.fixture
def again(tiny, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", ".", dirs_exist_ok=True)
    # The tiny model's random weights may differ with torch's version.
    stored = json.loads(Path("store/n/result.json").read_text())
    monkeypatch.setattr(fingerprint, "weights_digest", lambda parts: stored["fingerprint"]["weights"])
    request = json.loads(Path("request.json").read_text())
    request["params"]["model_path"] = str(tiny("flux_dev"))
    return lambda **params: send(request | {"params": request["params"] | params})


def test_its_result_is_handed_out(again):
    result = again()
    assert (result["replayed"], result["steps_done"], result["cost"]["attempts"]) == (True, 3, 2)
    assert [sample["step"] for sample in result["samples"]] == [0, 3]


def test_its_checkpoint_gives_its_lora_and_is_trained_further(again):
    lora = safetensors.numpy.load_file("store/n/n.safetensors")
    result = again(steps=5)
    assert (result["resumed_from_step"], result["steps_done"]) == (3, 5)
    remade = safetensors.numpy.load_file(Path(result["output_path"], "n", "n_000000003.safetensors"))
    assert {key: value.tobytes() for key, value in remade.items()} == {k: v.tobytes() for k, v in lora.items()}
    newest = read_checkpoint(Path("store/n/resume/000000005.checkpoint"))
    tensors = safetensors.numpy.load_file(newest.path)
    assert {tensors[moments["step"]["tensor"]].item() for moments in newest.state["optimizer"].values()} == {5}
    assert len(tensors["losses"]) == 5
