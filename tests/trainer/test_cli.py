import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lorapod.formats import events
from lorapod.models import MODELS
from lorapod_trainer import cli
from tests.support import ROOT
from tests.support.hub import Hub
from tests.support.media import photos
from tests.support.tiny import copy_with_short_prompts

JOB = """\
job: extension
config:
  name: first
  process:
    - type: sd_trainer
      training_folder: out
      device: cpu
      network: {type: lora, linear: 4, linear_alpha: 4}
      datasets:
        - {folder_path: "${PHOTOS}", resolution: [64]}
      train: {steps: 2, lr: 1e-3, optimizer: adamw8bit, noise_scheduler: flowmatch}
      model: {name_or_path: "${MODEL}", is_flux: true}
      sample: {sample_steps: 1, prompts: ["a cat --w 32 --h 48"]}
meta: {name: "[name]", note: "${HF_TOKEN}"}
"""


@pytest.fixture(autouse=True)
def _job_file(tiny, tmp_path, monkeypatch):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "mine.yml").write_text(JOB)
    monkeypatch.setenv("PHOTOS", str(photos(tmp_path / "photos")))
    copy_with_short_prompts("flux_dev", tiny("flux_dev"), tmp_path / "model")
    monkeypatch.setenv("MODEL", str(tmp_path / "model"))
    monkeypatch.setenv("HF_TOKEN", "the-secret-token")


def test_run_py_works_by_itself_and_downloads_its_model(tiny, tmp_path, monkeypatch):
    with Hub(tiny("flux_dev").parent.parent) as hub:
        monkeypatch.setenv("MODEL", "/".join(tiny("flux_dev").parts[-2:]))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        subprocess.run(
            [sys.executable, ROOT / "ai-toolkit" / "run.py", "mine", "-n", "other", "-l", "logs/a.txt"], check=True
        )
    assert not any("kernels" in path for path in hub.requests)
    assert {Path(name).parent.name for name in hub.downloads} == MODELS["flux_dev"].components.keys()
    with safetensors.safe_open("out/other/other.safetensors", "pt") as lora:
        assert (lora.metadata()["name"], lora.metadata()["note"]) == ("other", "[redacted]")
    assert len(list(Path("out/other/samples").iterdir())) == 2
    assert "Step 2 of 2" in Path("logs/a.txt").read_text()
    assert "the-secret-token" not in Path("out/other/config.yaml").read_text()


@pytest.mark.parametrize("recover", [False, True])
def test_recover_continues_after_a_failure(capsys, recover):
    Path("bad.yaml").write_text(JOB.replace("is_flux: true", "is_flux: true, quantize: true, qtype: fp3"))
    assert cli.main(["bad.yaml", "mine", *["-r"] * recover]) == 1
    assert 'Error: model.qtype "fp3" is not supported' in capsys.readouterr().out
    assert Path("out/first/first.safetensors").exists() == recover
    assert os.environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"


def test_push_to_hub_is_tried_first_and_can_be_made_up_for(make_store, monkeypatch, capsys):
    store = make_store("hf")
    Path("push.yaml").write_text(
        JOB.replace("      model:", "      save: {push_to_hub: true, hf_repo_id: me/cat}\n      model:")
    )
    store.proxy.fault = lambda request: 403
    assert (cli.main(["push.yaml"]), list(Path("out/first").iterdir())) == (1, [])
    store.proxy.fault = lambda request: 403 if "/commit/" in request.path else None
    assert cli.main(["push.yaml"]) == 1
    assert "The LoRA is complete and is saved in" in capsys.readouterr().out
    store.proxy.fault = lambda request: None
    assert (cli.main(["push.yaml"]), "Step 2 of 2" in capsys.readouterr().out) == (0, False)
    pushed = store.hub.repo("me/cat") / "first.safetensors"
    assert (pushed.read_bytes(), store.hub.private) == (Path("out/first", pushed.name).read_bytes(), {"me/cat"})


@pytest.mark.long
def test_the_seed_variable_seeds_training(monkeypatch):
    loras = []
    for name, seed in zip("abc", "112", strict=True):
        monkeypatch.setenv("SEED", seed)
        assert cli.main(["mine", "--name", name]) == 0
        loras.append(
            torch.cat([t.flatten() for t in safetensors.torch.load_file(f"out/{name}/{name}.safetensors").values()])
        )
    assert (torch.equal(loras[0], loras[1]), torch.equal(loras[0], loras[2])) == (True, False)


def test_a_full_disk_is_its_own_cause_and_leaves_no_torn_file(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    seen = []
    monkeypatch.setattr(events, "open_emitter", lambda: seen.append)
    monkeypatch.setattr(os, "fsync", full)
    assert cli.main(["mine"]) == 1
    assert seen[-1].code == "disk_full"
    assert [path.name for path in Path("out/first").rglob("*.*") if path.suffix != ".jpg"] == ["config.yaml"]


def test_a_mistake_is_reported_before_torch_is_imported():
    code = (
        "import sys; from lorapod_trainer.cli import main; print(main(['mine', '-n', '../x']), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-2:] == ["1", "False"]
