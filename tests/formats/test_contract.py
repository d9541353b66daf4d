"""The published schema. `send` also checks against it every reply that any other test gets."""

import json
from typing import get_args

import jsonschema
import pytest
from typer.testing import CliRunner

import rp_handler
from lorapod.cli.app import app
from lorapod.config.generate_request import is_about_generating, parse_generate_request
from lorapod.config.request import Action, parse_request
from lorapod.core.errors import JobError
from lorapod.formats.contract.actions import action_of
from lorapod.worker.dispatch import Worker
from tests.support.contract import published, validator
from tests.support.handler import send

LINK = "https://photos.example/a.jpg"


def test_the_command_prints_a_valid_schema_of_every_action():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)

    jsonschema.Draft202012Validator.check_schema(schema)
    assert schema == published()
    assert schema["properties"].keys() == {*get_args(Action), "delete"}
    for params in ("Params", "GenerateParams"):
        assert all("It must be" in field["description"] for field in schema["$defs"][params]["properties"].values())


def _generate(**params):
    return {"action": "generate", "params": {"prompts": "a cat"} | params}


@pytest.mark.parametrize(
    ("request_input", "is_valid"),
    [
        ({}, True),
        ({"action": None, "model": None, "params": None}, True),
        ({"params": {"resolution": 512, "steps": "500", "learning_rate": "1e-4", "seed": None}}, True),
        ({"params": {"resolution": [512, 1024], "sample_prompts": ["a", {"prompt": "b", "width": 64}]}}, True),
        ({"params": {"dataset_path": [LINK], "datasets": ["a", {"path": [LINK], "repeats": 2}]}}, True),
        ({"params": {"datasets": "a", "control_path": "b", "from_lora": "c", "validation": {"holdout": 0.1}}}, True),
        ({"action": "caption", "params": {"metadata": {"a": [1, None]}}}, True),
        ({"action": "plan", "params": {"prompts": ["a"], "gpu": "H100"}}, True),
        (_generate(loras=["a", {"name": "n", "strength": None}], strength=0.5, seed=[1, 2], metadata="007"), True),
        (_generate(prompts={"prompt": "a"}, config={"train": None, "model": {"quantize": True}}), True),
        ({"params": {"step": 1}}, False),
        ({"params": {"steps": 0}}, False),
        ({"params": {"steps": "many"}}, False),
        ({"params": {"dataset_path": []}}, False),
        ({"params": {"resolution": [8]}}, False),
        ({"params": {"sample_prompts": [{"width": 64}]}}, False),
        ({"params": {"datasets": [{"path": "a", "repeats": 10_001}]}}, False),
        ({"action": "plan", "params": {"gpu_count": 65}}, False),
        ({"action": "generate", "params": {}}, False),
        (_generate(strength=101), False),
    ],
)
def test_the_schema_and_the_worker_accept_the_same_requests(request_input, is_valid):
    parse = parse_generate_request if is_about_generating(request_input) else parse_request
    try:
        is_accepted = bool(parse(request_input, {}))
    except JobError:
        is_accepted = False

    assert (is_accepted, validator(action_of(request_input), "request").is_valid(request_input)) == (is_valid, is_valid)


def test_delete_needs_a_name():
    assert validator("delete", "request").is_valid({"action": "delete", "params": {"name": "n", "store": "s3://b"}})
    assert not validator("delete", "request").is_valid({"action": "delete", "params": {"store": "s3://b"}})


def test_every_object_of_fixed_keys_refuses_others():
    objects = {name: schema for name, schema in published()["$defs"].items() if "properties" in schema}

    assert "TrainResult" in objects
    assert [name for name, schema in objects.items() if schema.get("additionalProperties") is not False] == []


def test_a_result_that_breaks_its_type_is_logged_and_still_returned(caplog):
    async def status(request, context):
        return await rp_handler.ACTIONS["status"](request, context) | {"surprise": 1}

    assert send({"action": "status"})["status"] == "success"
    assert "does not match" not in caplog.text
    with pytest.raises(jsonschema.ValidationError) as caught:
        send({"action": "status"}, worker=Worker({"status": status}))

    assert (caught.value.instance["status"], caught.value.instance["surprise"]) == ("success", 1)
    assert "The result does not match `lorapod schema` at surprise" in caplog.text
