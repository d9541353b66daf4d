"""The request that a command line describes."""

import shlex
from pathlib import Path

import pytest

from lorapod.cli.flags import RequestFlags
from lorapod.cli.request import build_request
from tests.support.media import photos
from tests.support.terminal import cli_json, run_cli

REG = {"path": "people", "is_reg": True}


@pytest.fixture(autouse=True)
def _folders():
    for number, name in enumerate(("anna", "bob", "people")):
        photos(Path(name), first=2 * number)


def params_of(**flags):
    params = build_request(RequestFlags(**flags))["params"]
    return {key: value for key, value in params.items() if value is not None}


@pytest.mark.parametrize(
    "datasets", ["anna bob", "--dataset anna --dataset bob", "anna --dataset bob", "anna --reg people"]
)
def test_a_second_dataset_adds_to_the_first(datasets):
    same_twice = ["--model", "flux_dev"] * 2
    assert cli_json("inspect", *datasets.split(), *same_twice)["dataset"]["count"] == 4


def test_each_dataset_takes_its_own_flags_in_order():
    flags = {"trigger_word": ["ann4", "b0b"], "default_caption": ["a photo"], "mask_path": ["m1", "m2"]}
    assert params_of(paths=["anna", "bob"], reg=["people"], reg_caption=["a person"], **flags) == {
        "dataset_path": "anna",
        "trigger_word": "ann4",
        "default_caption": "a photo",
        "mask_path": "m1",
        "datasets": [{"path": "bob", "trigger_word": "b0b", "mask_path": "m2"}, REG | {"default_caption": "a person"}],
    }


def test_datasets_replace_the_files_subjects_and_reg_its_regularisation():
    Path("r.yaml").write_text("params: {datasets: [old, {path: crowd, is_reg: true}]}")
    crowd = REG | {"path": "crowd"}
    assert params_of(paths=["r.yaml"]) == {"datasets": ["old", crowd]}
    assert params_of(paths=["r.yaml", "anna"]) == {"dataset_path": "anna", "datasets": [crowd]}
    assert params_of(paths=["r.yaml"], reg=["people"]) == {"datasets": ["old", REG]}


def test_a_toml_file_is_a_dataset():
    Path("set.toml").write_text("[general]\n")
    assert params_of(paths=["set.toml"]) == {"dataset_path": "set.toml"}


def test_set_keeps_text_and_reads_decimal_numbers():
    assignments = ["config.sample.neg=text: #1", "config.logging.run_name=007", "steps=0500", "sample_prompts=[no]"]
    assert params_of(assignments=assignments) == {
        "config": {"sample": {"neg": "text: #1"}, "logging": {"run_name": "007"}},
        "steps": 500,
        "sample_prompts": ["no"],
    }


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("inspect anna --steps 2.000", "write either 2000 or 2"),
        ("inspect anna --set config.train.steps=2.000", "write either 2000 or 2"),
        ("inspect anna --steps 5 --steps=6", "--steps is given more than once"),
        ("generate --neg a --negative-prompt b", "--neg is given more than once"),
        ("resume --max-cost-usd 1 --max-cost-usd 2", "--max-cost-usd is given more than once"),
        ("deploy --env A=1 --env A=2", "--env gives A twice"),
        ("inspect anna --set steps=5 --set params.steps=6", "--set gives steps twice"),
        ("inspect anna --set config.train.lr=1 --set config.train={}", "--set gives config.train twice"),
        ("inspect anna --steps 5 --set steps=6", "steps is given twice, by a flag and by --set"),
        ("inspect anna --trigger-word a --trigger-word b", "--trigger-word is given 2 times, but there is one dataset"),
        ("inspect anna bob --control c", "--control is given once, for 2 datasets"),
        ("inspect anna --dataset bob --trigger-word a --trigger-word b", "unclear which dataset"),
        ("inspect anna --reg ./anna", "anna is given twice"),
        ("inspect anna --reg-caption person", "Give them with --reg"),
        ("inspect anna --trigger-word \u201cohwx\u201d", "has quotes that would be trained"),
    ],
)
def test_an_unclear_command_is_refused(command, says):
    assert says in " ".join(run_cli(*shlex.split(command), code=2).stderr.split())
