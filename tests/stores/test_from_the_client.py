"""A store as the client meets it: on a network volume, open to anyone, and with the client's own uploads."""

import hashlib
import json
from pathlib import Path

import pytest

from lorapod.client import Client
from lorapod.client.store_access import StoreAccess
from lorapod.client.upload import request
from lorapod.core.errors import JobError
from lorapod.formats.records import StoredAttempt
from tests.stores.calls import DirectConnection, call
from tests.support.s3 import KEY_ID, SECRET, SLOW_BYTES, act_like_a_volume

LORA = bytes(SLOW_BYTES)


@pytest.fixture(autouse=True)
def _stores_in_this_process(monkeypatch):
    monkeypatch.setattr("lorapod.stores.client.StoreConnection", DirectConnection)
    monkeypatch.setattr("lorapod.client.job_store.SharedConnection", DirectConnection)


@pytest.fixture
def volume_keys(monkeypatch):
    monkeypatch.setenv("RUNPOD_S3_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("RUNPOD_S3_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture
def on_a_volume(laptop, monkeypatch, volume_keys):
    """A laptop whose store is on a volume in a data centre that is newer than lorapod. No worker takes its jobs."""
    laptop.cloud.has_workers = False
    laptop.cloud.volumes[laptop.store.bucket] = "AP-NEW-1"
    laptop.endpoint.settings |= {"networkVolumes": [laptop.store.bucket]}
    monkeypatch.setenv("LORAPOD_STORE", "/runpod-volume/my loras")
    monkeypatch.setenv("LORAPOD_RUNPOD_S3_URL", laptop.store.proxy.url)
    return laptop


def test_on_a_volume_a_missing_key_is_missing_and_a_refusal_is_an_error(make_store, volume_keys):
    store = make_store("s3")
    store.write("log.txt", b"log")
    act_like_a_volume(store)
    location = StoreAccess(url="/runpod-volume/my loras", volume=store.bucket, s3_url=store.proxy.url).location()
    reading = ("read", ["log.txt", "result.json"])
    getting = ("get", {"log.txt": Path("log"), "report.html": Path("report")})
    assert call(store, reading, getting, location=location) == [{"log.txt": b"log"}, ["log.txt"]]

    vague_reply = (400, {}, b"<Error><Code>InvalidArgument</Code></Error>")
    for fault in (lambda request: 403, lambda request: vague_reply if request.method == "GET" else 403):
        store.proxy.fault = fault
        for refused in (reading, getting):
            with pytest.raises(JobError, match=r"HTTP 403.*RUNPOD_S3_ACCESS_KEY_ID"):
                call(store, refused, location=location)


def test_a_job_on_a_volume_is_sent_followed_cancelled_and_pulled_without_listing_a_large_file(on_a_volume, monkeypatch):
    store = on_a_volume.store
    store.write("n_000000002.safetensors", LORA)
    store.write("resume/000000002.checkpoint", LORA)
    stalled = act_like_a_volume(store)
    monkeypatch.setattr(request, "INLINE_BYTES", 0)
    job = on_a_volume.submit("endpoint")

    lora = {"file": "n_000000002.safetensors", "sha256": hashlib.sha256(LORA).hexdigest(), "bytes": len(LORA)}
    save = {"step": 2, "final": False, "loras": [lora]}
    attempt = StoredAttempt(id="a", claim=1, job_id=next(iter(on_a_volume.endpoint.jobs)), save=save)
    store.write(attempt.key, attempt.dump())
    assert job.refresh().trouble is None
    assert job.glimpse().previews == []
    assert job.cancel().trouble is None
    assert Path(job.fetch()["loras"][0]["path"]).read_bytes() == LORA
    assert stalled == []


def test_a_volume_where_no_s3_api_answers_is_refused(on_a_volume):
    on_a_volume.store.proxy.fault = lambda request: "drop"
    with pytest.raises(JobError, match=r"AP-NEW-1, where no S3 API answers.*EU-RO-1"):
        on_a_volume.submit("endpoint")
    assert on_a_volume.endpoint.accepted == []


def test_nothing_is_sent_to_a_public_store_unless_it_is_allowed(laptop, monkeypatch):
    laptop.cloud.has_workers = False
    monkeypatch.setattr(request, "INLINE_BYTES", 0)
    laptop.store.make_public()
    with pytest.raises(JobError, match="--allow-public-store"):
        laptop.submit("endpoint")
    assert (laptop.store.files(), laptop.endpoint.accepted) == ({}, [])
    laptop.submit("endpoint", allow_public_store=True)
    assert laptop.endpoint.accepted[0]["input"]["params"]["allow_public_store"] is True


def test_the_dataset_leaves_the_store_with_the_fetch_and_returns_for_more_steps(laptop, monkeypatch):
    laptop.cloud.has_workers = False
    monkeypatch.setattr(request, "INLINE_BYTES", 0)

    def inputs():
        return {key: data for key, data in laptop.store.files().items() if not key.startswith("resume/sent-")}

    job = laptop.submit("endpoint")
    uploaded = inputs()
    assert [key[:13] for key in uploaded] == ["resume/input-"]
    job.fetch()
    assert inputs() == uploaded

    (record_file,) = Client().services.home.glob(f"jobs/{job.id}/job.json")
    result = {"status": "success", "finished": True, "steps_done": 6, "loras": [], "samples": []}
    ending = {"state": "finished", "runs": [], "result": result}
    record_file.write_text(json.dumps(json.loads(record_file.read_text()) | ending))
    job.fetch()
    assert inputs() == {}
    job.resume(steps=9)
    assert inputs() == uploaded
