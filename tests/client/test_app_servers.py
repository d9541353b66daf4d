"""What an app's servers keep on their disks, and what they know after another has acted."""

import asyncio
import base64
import gc
from pathlib import Path

import pytest

from lorapod.client import AsyncClient, Client, JobError
from lorapod.runpod_api.http import RefusedError
from tests.client.fakes import FakeStore
from tests.client.test_async_client import call_threads
from tests.client.test_takeover import before_next_call, find, submit
from tests.client.test_webhooks import delivery, handle
from tests.support.contract import conforming
from tests.support.marks import marked_files, marked_photos
from tests.support.toy_jobs import toy_job_files


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """The params of two marked photos, and a search for them. The garbage collector must not be what removes them."""
    marks = marked_photos(tmp_path / "phone")
    files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in (tmp_path / "phone").iterdir()}
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    gc.disable()
    yield (
        {"dataset_path": None, "dataset_files": files, "resolution": 64},
        lambda: [name for name in marked_files(tmp_path, marks) if not name.startswith("phone/")],
    )
    gc.enable()


@pytest.mark.parametrize("inline_bytes", [10**6, 0], ids=["in the request", "through the store"])
def test_the_sender_keeps_no_photos_and_still_sends_a_paused_job_again(world, upload, monkeypatch, inline_bytes):
    params, kept = upload
    monkeypatch.setattr("lorapod.client.upload.request.INLINE_BYTES", inline_bytes)
    job = submit(world, **params)
    assert kept() == []

    world.endpoint_returns("job1", 2, "deadline")
    assert handle(world, delivery(world, 1), "first").runpod_id == job.status.runpod_id == "job2"
    one, other = (body["input"]["params"] for body in world.queue.accepted)
    assert (one.get("dataset_files"), one["config"]) == (other.get("dataset_files"), other["config"])
    assert kept() == []


def test_the_sender_keeps_the_photos_that_the_store_does_not_have(world, upload):
    params, kept = upload
    submit(world, allow_public_store=True, **params)
    assert [Path(name).name for name in kept()] == ["request.json"]


def test_a_refused_photo_leaves_no_copy_of_the_others(world, upload):
    params, kept = upload
    params["dataset_files"]["bad.jpg"] = "AAAA"
    with pytest.raises(JobError) as raised:
        submit(world, **params)
    assert [each["file"] for each in raised.value.files] == ["bad.jpg"]
    assert kept() == []


def test_a_job_that_runpod_refuses_leaves_no_photos(world, upload, monkeypatch):
    params, kept = upload

    def refuse():
        raise RefusedError("start the job", 402, "no funds")

    async def train():
        client = AsyncClient()
        offer = await client.prepare(world.request(**params), endpoint="abc123")
        await client.submit(offer)

    async def main():
        try:
            await train()
        except JobError as error:
            return error.code

    before_next_call(monkeypatch, world.queue, "run", refuse)
    assert asyncio.run(main()) == "runpod"
    for thread in call_threads():
        thread.join()
    assert kept() == []


def test_a_job_that_another_server_has_deleted_is_not_found(world):
    job = submit(world)
    world.endpoint_returns("job1", 6, "completed")
    assert job.wait().state == "finished"
    world.store = FakeStore(world.clock)

    for server in ("first", "empty"):
        with pytest.raises(JobError) as searched:
            find(world, server)
        assert (searched.value.code, searched.value.reason) == ("invalid_request", "no_such_job")
    with pytest.raises(JobError) as delivered:
        handle(world, delivery(world, 1), "first")
    assert delivered.value.reason == "no_such_job"


def test_a_name_generates_with_the_job_that_has_replaced_a_deleted_one(laptop):
    laptop.cloud.has_workers = False
    laptop.submit("endpoint")
    laptop.switch_off()
    deleted = asyncio.run(AsyncClient("second").delete("n", endpoint="abc123"))
    assert conforming({"action": "delete"}, deleted)["deleted_files"]
    for key, content in toy_job_files("n", model_path="me/toy").items():
        laptop.store.write(key, content)

    request = {"action": "generate", "params": {"name": "n", "prompts": ["a"]}}
    for client in (Client(), Client("empty")):
        assert client.prepare(request, endpoint="abc123").loras == ["n (step 2)"]
