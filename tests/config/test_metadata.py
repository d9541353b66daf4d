import json
from pathlib import Path

import pytest

from lorapod.cli.flags import RequestFlags
from lorapod.cli.generate_flags import GenerateFlags, build_generate_request
from lorapod.cli.request import build_request
from lorapod.cli.terminal import Terminal
from lorapod.client import JobError, load_request
from lorapod.core.results import error_result, with_metadata
from tests.support.handler import send
from tests.support.metadata import METADATA


@pytest.mark.parametrize("metadata", [METADATA, "007", 0, [], {"a": "é" * 2044}])
@pytest.mark.parametrize(
    "request_input",
    [
        {"action": "status"},
        {"action": "no such action"},
        {"params": {"steps": "many"}},
        {"action": "generate"},
        {"action": "caption"},
    ],
)
def test_it_comes_back_with_any_reply(monkeypatch, tmp_path, request_input, metadata):
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(tmp_path))

    result = send(request_input | {"params": request_input.get("params", {}) | {"metadata": metadata}})

    assert json.dumps(result["metadata"]) == json.dumps(metadata)
    assert "metadata" not in result.get("error", "")


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        ({"a": "é" * 2045}, "must be JSON of up to 4,096 bytes"),
        (json.loads("[" * 12 + "]" * 12), "10 levels"),
        ({"a": float("nan")}, "must be JSON"),
        ({7: "a"}, "must be JSON"),
        ({"a": "\ud800"}, "not valid Unicode"),
        ({"note": "one\nhf_" + "x1" * 17}, "holds a token"),
        ({"path": "https://app.example/?key=the-workers-secret"}, "holds a token"),
        ({"the-jobs-secret": 1}, "holds a token"),
    ],
)
@pytest.mark.parametrize("action", ["train", "generate"])
def test_what_cannot_be_returned_is_refused(monkeypatch, action, metadata, problem):
    monkeypatch.setenv("HF_TOKEN", "the-workers-secret")
    params = {"metadata": metadata} | ({"prompts": ["a"]} if action == "generate" else {})

    result = send({"action": action, "params": params}, s3Config={"accessSecret": "the-jobs-secret"} | _BUCKET)

    assert (result["code"], "metadata" in result) == ("invalid_request", False)
    assert "params.metadata" in result["error"]
    assert problem in result["error"]


_BUCKET = {"accessId": "the-jobs-key-id", "bucketName": "bucket", "endpointUrl": "http://127.0.0.1:9"}


def test_files_and_flags_keep_its_values():
    Path("a.json").write_text(json.dumps({"params": {"metadata": METADATA}}))
    Path("a.yaml").write_text("params:\n  metadata: {id: 007, name: 12, steps: 2.000, country: no, paid: true, to: ~}")
    text = json.dumps(METADATA)

    assert json.dumps(load_request("a.json")["params"]["metadata"]) == text
    assert json.dumps(build_request(RequestFlags(metadata=text))["params"]["metadata"]) == text
    assert json.dumps(build_generate_request(GenerateFlags(metadata=text))["params"]["metadata"]) == text
    assert build_request(RequestFlags(assignments=["metadata.id=007"]))["params"]["metadata"] == {"id": "007"}
    expected = {"id": "007", "name": 12, "steps": 2.0, "country": "no", "paid": True, "to": None}
    assert load_request("a.yaml")["params"]["metadata"] == expected
    with pytest.raises(JobError, match="--metadata must be JSON"):
        build_request(RequestFlags(metadata="{id: 7}"))


def test_the_command_line_prints_it_with_a_failure(capsys):
    error = JobError("dataset", "It broke.")

    Terminal(as_json=True).error(error, with_metadata(error_result(error), METADATA))

    assert json.loads(capsys.readouterr().out)["metadata"] == METADATA
