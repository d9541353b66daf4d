import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lorapod.models import MODELS
from tests.support.cloud import KEY
from tests.support.laptop import LORAPOD, steps_in
from tests.support.terminal import Terminal


def imported_by(*words):
    done = subprocess.run([sys.executable, "-X", "importtime", LORAPOD, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if line.startswith("import time")}


def test_help_imports_none_of_the_work():
    assert not imported_by("train", "--help") & {"yaml", "numpy", "httpx2", "lorapod.client", "rich.console"}


def test_the_client_never_imports_torch(laptop):
    modules = imported_by(*laptop.train_command("endpoint"), "--yes")

    assert "lorapod.client.download" in modules
    assert not modules & {"torch", "runpod", "diffusers"}


@pytest.mark.long
def test_a_job_runs_here_with_flags_over_its_file_and_plain_lines(laptop, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    laptop.train_here()
    laptop.does("time.sleep(0.3)")
    laptop.train_here()
    Path("job.yaml").write_text(yaml.safe_dump(laptop.request(steps=100, seed=7)))

    done = laptop.run("train", "job.yaml", "--steps", "5", "--set", "save_every=5", "--out", "my out", "--json")

    result = json.loads(done.stdout)
    assert result["loras"][0]["path"] == str(laptop.folder / "my out/n/n.safetensors")
    assert steps_in(result["loras"][0]["path"]) == 5
    assert "Start?" not in done.stderr
    assert "| loss 1.0000 | 0 s left" in done.stderr
    assert "has finished: to train on" in laptop.run("resume", code=2).stderr
    assert laptop.json("resume", "--steps", "7")["resumed_from_step"] == 5
    assert laptop.run("jobs").stdout.splitlines()[1].split()[:5] == ["n", "flux_dev", "here", "finished", "7/7"]


@pytest.mark.long_but("50")
@pytest.mark.parametrize("columns", [50, 100])
def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_it_tidy(laptop, columns):
    laptop.hold_at(3)
    terminal = Terminal([LORAPOD, *laptop.train_command("endpoint")], columns)
    terminal.wait_for("Quote", "Start? [y/N]")
    terminal.type("y\n")

    bar, figures = terminal.wait_for("step 3/6", "so far").splitlines()[-2:]
    assert bar.split()[1] == "Training"
    assert "━" in bar
    assert figures.startswith("  loss 1.0000 | 0 s left | $0.0")
    terminal.type("\x03")

    assert terminal.end() == 130
    assert "n is saved at step 4 of 6" in terminal.text
    assert "━" not in terminal.text
    assert terminal.has_cursor


def test_keys_come_from_a_dot_env_file(laptop, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    Path(".env").write_text(f"RUNPOD_API_KEY={KEY}\n")

    quote = laptop.json("plan", "--model", "flux_dev", "--dataset", "photos", "--pod", "4090")["quote"]
    assert (quote["usd_per_hour"], quote["usd"] > 0, laptop.cloud.pods) == (0.69, True, {})


def test_what_costs_nothing_answers_in_words_and_as_json(laptop):
    Path("photos/0.txt").write_text("[bold]a \x1b[31mcat")

    assert list(laptop.json("models")["details"]) == list(MODELS)
    assert "(gated)" in laptop.run("models").stdout
    assert "[bold]a" in laptop.run("inspect", "--model", "flux_dev", "--dataset", "photos").stdout
    said = laptop.run("plan", "--model", "flux_dev", "--gpu", "H100").stdout
    assert "H100" in said
    assert "Quote" in said


@pytest.mark.long_but("train missing.yaml-missing.yaml")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --model flux", "flux_dev"),
        ("train --model flux_dev --dataset nowhere --endpoint abc123", "nowhere does not exist"),
        ("train --model flux_dev --dataset photos --steps many", "steps must be a whole number"),
        ("train --model flux_dev --dataset photos --set stepz=3", "did you mean steps"),
        ("train --dataset photos --endpoint abc123 --pod H100", "keep one"),
        ("train --model flux_dev --dataset photos --endpoint abc123 --out photos/0.png", "pass another --out"),
        ("train missing.yaml", "missing.yaml"),
        ("watch", "no jobs yet"),
    ],
)
def test_a_mistake_is_one_sentence_and_exit_code_2(laptop, words, cause):
    done = laptop.run(*words.split(), "--json", code=2)

    assert cause in json.loads(done.stdout)["error"]
    assert done.stderr.count("\n") == 1
