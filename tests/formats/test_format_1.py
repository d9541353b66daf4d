"""Everything that format 1 stored opens whole. tests/fixtures/format-1/README.md describes the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from lorapod.client import Client
from lorapod.console.state import ConsoleState
from lorapod.demo import MODEL
from lorapod.formats import records
from lorapod.formats.checkpoint import read_checkpoint
from lorapod.formats.pod_order import PodOrder, PodOutcome, PodRequest
from tests.support import FORMAT_1
from tests.support.handler import send


@pytest.fixture
def send_again():
    shutil.copytree(FORMAT_1 / "worker", ".", dirs_exist_ok=True)
    shutil.copytree(MODEL, "model")

    def send_again(name, **params):
        request = json.loads(Path(f"{name}.json").read_text())
        request["params"] |= params
        return send(request)

    return send_again


def assert_holds_all_of(found, stored):
    """A later release may add keys, but must keep every stored one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds_all_of(found[key], value)
    elif isinstance(stored, list):
        for item, value in zip(found, stored, strict=True):
            assert_holds_all_of(item, value)
    else:
        assert found == stored


def test_a_finished_job_is_replayed(send_again):
    result = send_again("finished")

    assert result["replayed"]
    assert result["steps_done"] == 3
    assert [sample["step"] for sample in result["samples"]] == [0, 3]
    stored_lora = FORMAT_1 / "worker/store/finished/finished.safetensors"
    assert Path(result["loras"][0]["path"]).read_bytes() == stored_lora.read_bytes()


def test_a_finished_job_gives_its_lora_again_and_trains_further(send_again):
    lora = safetensors.numpy.load_file("store/finished/finished.safetensors")

    result = send_again("finished", steps=5)

    assert result["resumed_from_step"] == 3
    assert result["steps_done"] == 5
    remade = safetensors.numpy.load_file(Path(result["output_path"], "finished", "finished_000000003.safetensors"))
    np.testing.assert_equal(remade, lora)
    newest = read_checkpoint(Path("store/finished/resume/000000005.checkpoint"))
    tensors = safetensors.numpy.load_file(newest.path)
    assert {tensors[moments["step"]["tensor"]].item() for moments in newest.state["optimizer"].values()} == {5}
    assert len(tensors["losses"]) == 5


def test_a_half_done_job_resumes_to_the_lora_that_its_own_release_made(send_again):
    result = send_again("half")

    assert result["resumed_from_step"] == 1
    assert result["finished"]
    assert result["cost"]["attempts"] == 2
    expected = safetensors.numpy.load_file("half-when-resumed.safetensors")
    lora = safetensors.numpy.load_file(result["loras"][0]["path"])
    assert lora.keys() == expected.keys()
    for key, tensor in expected.items():
        np.testing.assert_allclose(lora[key], tensor, rtol=0, atol=0.01 * np.abs(tensor).max())


def test_a_clients_history_opens_whole(tmp_path):
    shutil.copytree(FORMAT_1 / "client", tmp_path / "state")

    jobs = Client(tmp_path / "state").jobs()

    assert [(job.name, job.status.where, job.status.state) for job in jobs] == [
        ("here", "local", "finished"),
        ("queued", "endpoint", "finished"),
        ("rented", "pod", "finished"),
        ("waiting", "endpoint", "queued"),
    ]
    for job, path in zip(jobs, sorted((tmp_path / "state").glob("jobs/*/job.json")), strict=True):
        stored = json.loads(path.read_text())
        assert job.status.result == stored["result"]
        assert job.status.runpod_id == stored["runs"][-1]["id"]
        assert job.request == json.loads(path.with_name("request.json").read_text())["asked"]
        assert job.quote_resume(12)["seconds"] > 0


def test_the_consoles_state_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "console", tmp_path / "console")
    stored = json.loads((folder / "desk.json").read_text())

    console = ConsoleState(folder)

    draft = console.drafts.of("tab-1")
    assert_holds_all_of(draft.form.model_dump(), stored["form"])
    assert console.drafts.last_page == "/settings"
    assert console.dataset.link == stored["link"]
    assert json.loads((folder / "desk.json").read_text())["format"] == 2
    reopened = ConsoleState(folder)
    assert (reopened.drafts.of("tab-2"), reopened.dataset.link) == (draft, stored["link"])
    params = draft.request(console.dataset)["params"]
    assert params["resolution"] == [512, 768]
    report = send({"action": "inspect", "model": "qwen_image", "params": {"dataset_path": params["dataset_path"]}})
    captions = {item["file"]: item["caption"] for item in report["dataset"]["items"]}
    assert captions == {"blue.png": "an edited caption", "red.png": "a red square"}


def test_a_pods_order_opens_whole_and_finds_its_files():
    text = (FORMAT_1 / "pod/order.json").read_text()

    order = PodOrder.model_validate_json(text)

    assert_holds_all_of(order.model_dump(), json.loads(text))
    for kind, key in [(PodRequest, order.request_key), (PodOutcome, order.outcome_key)]:
        data = (FORMAT_1 / "pod" / key.removeprefix("resume/")).read_bytes()
        assert_holds_all_of(records.parse_record(kind, key, {key: data}).model_dump(), json.loads(data))
