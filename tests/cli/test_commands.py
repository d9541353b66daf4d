"""The commands, run in this process."""

import json
import re
from pathlib import Path

import pytest
import typer
import yaml

from lorapod.cli.app import app
from lorapod.config.request import Params
from lorapod.core.advice import FLAG_BY_PARAM
from lorapod.models import MODELS
from tests.support.cloud import KEY
from tests.support.laptop import steps_in
from tests.support.terminal import run_cli


def json_of(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


@pytest.mark.parametrize("laptop", ["folder"], indirect=True)
def test_a_local_job_takes_flags_over_its_file_and_can_be_trained_further(laptop, monkeypatch):
    monkeypatch.delenv("LORAPOD_STORE")
    laptop.train_here()
    Path("job.yaml").write_text(yaml.safe_dump(laptop.request(steps=100, seed=7)))

    output = run_cli("train", "job.yaml", "--steps", "5", "--set", "save_every=5", "--out", "my out", "--json")

    result = json.loads(output.stdout)
    assert result["loras"][0]["path"] == str(laptop.folder / "my out/n/n.safetensors")
    assert steps_in(result["loras"][0]["path"]) == 5
    assert "Start?" not in output.stderr
    assert "has finished. To train it further" in run_cli("resume", code=2).stderr
    assert json_of("resume", "--steps", "+2")["resumed_from_step"] == 5
    assert run_cli("jobs").stdout.splitlines()[1].split()[:5] == ["n", "flux_dev", "local", "finished", "7/7"]


def test_keys_come_from_a_dot_env_file(laptop, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    Path(".env").write_text(f"RUNPOD_API_KEY={KEY}\n")

    quote = json_of("plan", "--model", "flux_dev", "--dataset", "photos", "--pod", "4090")["quote"]
    assert quote["usd_per_hour"] == 0.69
    assert quote["usd"] > 0
    assert laptop.cloud.pods == {}


def test_models_inspect_and_plan_answer_as_text_and_as_json(laptop):
    Path("photos/0.txt").write_text("[bold]a \x1b[31mcat")

    assert list(json_of("models")["details"]) == list(MODELS)
    assert "(gated)" in run_cli("models").stdout
    assert "[bold]a" in run_cli("inspect", "--model", "flux_dev", "--dataset", "photos").stdout
    plan = run_cli("plan", "--model", "flux_dev", "--gpu", "H100").stdout
    assert "H100" in plan
    assert "Quote" in plan


def test_models_helps_to_choose_within_80_columns():
    text = run_cli("models").stdout
    for_images, for_video, for_edits, _ = text.split("\n\n")
    details = json_of("models")["details"]

    assert max(map(len, text.splitlines())) <= 80
    for kind, section in {"image": for_images, "video": for_video, "edit": for_edits}.items():
        entries = {entry.split()[0]: " ".join(entry.split()) for entry in re.split(r"\n  (?=\S)", section)[1:]}
        assert entries.keys() == {key for key in details if kind in details[key]["kinds"]}
        assert [key for key in entries if "(recommended)" in entries[key]] == list(entries)[:1]
        for key, entry in entries.items():
            estimate = details[key]["estimates"][kind]
            assert f"{estimate['min_vram_gb']} GB of VRAM about ${estimate['usd']:.2f}" in entry
            assert all(details[key][name] in entry for name in ("purpose", "licence", "licence_summary"))
            assert ("(gated)" in entry) == details[key]["gated"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --model flux", "flux_dev"),
        ("train --model flux_dev --dataset nowhere --endpoint abc123", "nowhere does not exist"),
        ("train --model flux_dev --dataset photos --steps many", "--steps must be a whole number"),
        ("train --model flux_dev --dataset photos --set steps=0", "params.steps (--steps) must be"),
        ("inspect --model qwen_image_edit --dataset photos", "--control is missing"),
        ("inspect --model flux_dev --dataset photos --num-frames 9", "Remove --num-frames."),
        ("deploy --model flux_dev --max-workers 0", "--max-workers must be"),
        ("train --model flux_dev --dataset photos --set stepz=3", "Did you mean steps"),
        ("inspect photoz", "photoz does not exist. Did you mean photos?"),
        ("train photos/0.png", "is a single image"),
        ("train photos/0.png photos/1.png", "give the folder itself"),
        ("train photos --dataset photos", "photos is given twice"),
        ("train photos --steps +500", "lorapod resume --steps +N"),
        ("train --dataset photos --endpoint abc123 --pod H100", "Pass only one of"),
        ("train --model flux_dev --dataset photos --endpoint abc123 --out photos/0.png", "another folder with --out"),
        ("train missing.yaml", "missing.yaml"),
        ("watch", "no jobs yet"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(laptop, arguments, cause):
    output = run_cli(*arguments.split(), "--json", code=2)

    assert cause in json.loads(output.stdout)["error"]
    assert output.stderr.count("\n") == 1


def test_messages_know_the_flag_of_every_param():
    options = typer.main.get_command(app).commands["plan"].params
    assert {option.name: option.opts[0] for option in options if option.name in Params.model_fields} == FLAG_BY_PARAM
