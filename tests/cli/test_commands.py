import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lorapod.models import MODELS
from tests.support.cloud import KEY
from tests.support.laptop import LORAPOD, steps_in
from tests.support.terminal import PseudoTerminal


def imported_by(*arguments):
    """Run the command line, and return the names of the modules that it imported."""
    process = subprocess.run([sys.executable, "-X", "importtime", LORAPOD, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines() if line.startswith("import time")}


def test_help_imports_nothing_heavy():
    assert not imported_by("train", "--help") & {"yaml", "numpy", "httpx2", "lorapod.client", "rich.console"}


def test_the_client_never_imports_torch(laptop):
    modules = imported_by(*laptop.train_command("endpoint"), "--yes")

    assert "lorapod.client.download" in modules
    assert not modules & {"torch", "runpod", "diffusers"}


@pytest.mark.long
def test_a_local_job_takes_flags_over_its_file_and_prints_plain_lines(laptop, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    laptop.train_here()
    laptop.does("time.sleep(0.3)")
    laptop.train_here()
    Path("job.yaml").write_text(yaml.safe_dump(laptop.request(steps=100, seed=7)))

    process = laptop.run("train", "job.yaml", "--steps", "5", "--set", "save_every=5", "--out", "my out", "--json")

    result = json.loads(process.stdout)
    assert result["loras"][0]["path"] == str(laptop.folder / "my out/n/n.safetensors")
    assert steps_in(result["loras"][0]["path"]) == 5
    assert "Start?" not in process.stderr
    assert "| loss 1.0000 | 0 s left" in process.stderr
    assert "has finished: to train on" in laptop.run("resume", code=2).stderr
    assert laptop.json("resume", "--steps", "7")["resumed_from_step"] == 5
    assert laptop.run("jobs").stdout.splitlines()[1].split()[:5] == ["n", "flux_dev", "here", "finished", "7/7"]


@pytest.mark.long_but("50")
@pytest.mark.parametrize("columns", [50, 100])
def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_it_tidy(laptop, columns):
    laptop.hold_at(3)
    terminal = PseudoTerminal([LORAPOD, *laptop.train_command("endpoint")], columns)
    terminal.wait_for("Quote", "Start? [y/N]")
    terminal.type("y\n")

    bar, figures = terminal.wait_for("step 3/6", "so far").splitlines()[-2:]
    assert bar.split()[1] == "Training"
    assert "━" in bar
    assert figures.startswith("  loss 1.0000 | 0 s left | $0.0")
    terminal.type("\x03")

    assert terminal.wait_for_exit() == 130
    assert "n is saved at step 4 of 6" in terminal.text
    assert "━" not in terminal.text
    assert terminal.has_cursor


def test_keys_come_from_a_dot_env_file(laptop, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    Path(".env").write_text(f"RUNPOD_API_KEY={KEY}\n")

    quote = laptop.json("plan", "--model", "flux_dev", "--dataset", "photos", "--pod", "4090")["quote"]
    assert quote["usd_per_hour"] == 0.69
    assert quote["usd"] > 0
    assert laptop.cloud.pods == {}


def test_models_inspect_and_plan_answer_as_text_and_as_json(laptop):
    Path("photos/0.txt").write_text("[bold]a \x1b[31mcat")

    assert list(laptop.json("models")["details"]) == list(MODELS)
    assert "(gated)" in laptop.run("models").stdout
    assert "[bold]a" in laptop.run("inspect", "--model", "flux_dev", "--dataset", "photos").stdout
    plan = laptop.run("plan", "--model", "flux_dev", "--gpu", "H100").stdout
    assert "H100" in plan
    assert "Quote" in plan


@pytest.mark.long_but("train missing.yaml-missing.yaml")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --model flux", "flux_dev"),
        ("train --model flux_dev --dataset nowhere --endpoint abc123", "nowhere does not exist"),
        ("train --model flux_dev --dataset photos --steps many", "steps must be a whole number"),
        ("train --model flux_dev --dataset photos --set stepz=3", "did you mean steps"),
        ("inspect photos", "pass it with --dataset"),
        ("train --dataset photos --endpoint abc123 --pod H100", "keep one"),
        ("train --model flux_dev --dataset photos --endpoint abc123 --out photos/0.png", "pass another --out"),
        ("train missing.yaml", "missing.yaml"),
        ("watch", "no jobs yet"),
    ],
)
def test_a_mistake_is_one_sentence_and_exit_code_2(laptop, arguments, cause):
    process = laptop.run(*arguments.split(), "--json", code=2)

    assert cause in json.loads(process.stdout)["error"]
    assert process.stderr.count("\n") == 1
