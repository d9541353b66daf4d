"""The `delete` action, and what a deployed worker keeps of a job."""

import asyncio
import base64
import contextlib
import json
import shutil
from pathlib import Path

import pytest

import rp_handler
from lorapod.client.job_store import JobStore
from lorapod.client.store_access import StoreAccess
from lorapod.formats.records import StoredAttempt
from lorapod.stores.client import StoreClient
from lorapod.worker.dispatch import Worker
from tests.support import ROOT
from tests.support.handler import send
from tests.support.hub import READ_TOKEN
from tests.support.marks import files_under, marked_files, marked_photos
from tests.support.s3 import KEY_ID, SECRET, act_like_a_volume

RELEASED = ROOT / "tests" / "fixtures" / "format-1" / "worker" / "store"
LOCKS = ("scratch.lock", "encoded.lock")


def delete(store, name="finished", **params):
    return send({"action": "delete", "params": {"name": name, "store": getattr(store, "url", store), **params}})


def released_job(store, name="finished"):
    """Put the first release's finished job into the store under a name, and return its files."""
    folder = RELEASED / "finished"
    files = {key.replace("finished", name): (folder / key).read_bytes() for key in files_under(folder)}
    for key, content in files.items():
        store.write(key, content, name)
    return files


@pytest.fixture
def deployed(monkeypatch):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1/unused")
    monkeypatch.setenv("LORAPOD_STANDBY", "0")
    monkeypatch.setenv("LORAPOD_DISK_IS_PERSISTENT", "1")
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "1")
    monkeypatch.setenv("LORAPOD_RETRY_SECONDS", "0")


def test_a_released_job_goes_and_its_neighbours_and_the_users_files_stay(folder):
    files = released_job(folder)
    folder.write("generated/0123abcd-0123456789ab/1.png", b"picture", "finished")
    neighbours = {name: released_job(folder, name) for name in ("finished-2", "Finished", "finishe")}
    marked_photos(folder.folder / "finished" / "photos")

    result = delete(folder)
    assert (result["deleted_files"], result["freed_bytes"]) == (len(files) + 1, sum(map(len, files.values())) + 7)
    assert files_under(folder.folder / "finished") == [f"photos/{n}.{kind}" for n in "01" for kind in ("png", "txt")]
    assert "4 files" in result["warnings"][0]
    assert {name: folder.files(name) for name in neighbours} == neighbours
    assert delete(folder)["deleted_files"] == 0


def test_a_picture_that_arrives_while_the_records_are_still_there_goes_too(folder, monkeypatch):
    released_job(folder)
    erase = StoreClient.erase

    async def erase_after_an_upload(store, keys):
        if any(key.startswith("resume/") for key in keys):
            folder.write("generated/0123abcd-0123456789ab/1.png", b"picture", "finished")
        return await erase(store, keys)

    monkeypatch.setattr(StoreClient, "erase", erase_after_an_upload)
    assert delete(folder)["warnings"] == []
    assert files_under(folder.folder) == []


def test_a_folder_that_is_no_job_stays(folder):
    for key in ("README.md", "config.yaml", "project.safetensors", "captions/a.txt"):
        folder.write(key, b"mine", "project")
    assert delete(folder, "project")["deleted_files"] == 0
    assert len(folder.files("project")) == 4


@pytest.mark.parametrize("name", [None, "", ".", "..", "finished/..", "finished/", "_generated", "_code", "*"])
def test_a_name_that_is_no_jobs_is_refused(folder, name):
    files = released_job(folder)
    assert delete(folder, name)["code"] == "invalid_request"
    assert folder.files("finished") == files


def test_the_operators_limits_hold(folder, tmp_path, monkeypatch):
    files = released_job(folder)
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(tmp_path / "allowed"))
    assert "LORAPOD_ALLOWED_ROOTS" in delete(folder)["error"]

    shutil.copytree(RELEASED, "forced")
    monkeypatch.setenv("LORAPOD_PARAM_STORE", "forced")
    monkeypatch.setenv("LORAPOD_PARAM_NAME", "half")
    assert "LORAPOD_PARAM_NAME" in delete(folder)["error"]
    monkeypatch.delenv("LORAPOD_PARAM_NAME")
    assert delete(folder)["deleted_files"] == len(files)
    assert [path.name for path in Path("forced").iterdir()] == ["half"]
    assert folder.files("finished") == files


def test_old_versions_markers_and_unfinished_uploads_go(s3):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    released_job(s3)
    neighbour = released_job(s3, "finished-2")
    s3.write("report.html", b"a newer one", "finished")
    s3.write("resume/input-0-photos.zip", b"photos", "finished")
    s3.write("resume/input-0-photos.zip", None, "finished")
    for name in ("finished", "finished-2"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"my loras/{name}/resume/000000009.checkpoint")

    assert delete(s3)["warnings"] == []
    listing = s3.client.list_object_versions(Bucket=s3.bucket)
    left = listing["Versions"] + listing.get("DeleteMarkers", [])
    left += s3.client.list_multipart_uploads(Bucket=s3.bucket)["Uploads"]
    assert [entry["Key"].split("/")[1] for entry in left] == ["finished-2"] * (len(neighbour) + 1)


def test_a_volumes_large_files_are_deleted_without_listing_them(s3, monkeypatch):
    for key in released_job(s3):
        if not key.startswith("resume/") and key != "finished.safetensors":  # The stand-in takes these for large too.
            s3.write(key, b"small", "finished")
    stalled = act_like_a_volume(s3)
    monkeypatch.setenv("RUNPOD_S3_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("RUNPOD_S3_SECRET_ACCESS_KEY", SECRET)
    access = StoreAccess(url="/runpod-volume/my loras", volume=s3.bucket, s3_url=s3.proxy.url)
    with contextlib.closing(JobStore(access, "finished", 0)) as store:
        store.erase_job("finished", [])
    assert (s3.files("finished"), stalled) == ({}, [])


def test_keys_that_may_not_delete_are_an_error(s3):
    released_job(s3)
    s3.proxy.fault = lambda request: 403 if request.method == "DELETE" else None
    assert "may delete" in delete(s3)["error"]


@pytest.mark.long
def test_the_hub_loses_the_large_files_that_no_other_job_has(jobs, make_store, monkeypatch):
    store = make_store("hf")
    assert jobs(store)["finished"]
    assert jobs(store, name="n-2", steps=4)["finished"]  # Its LoRAs are the same files as two of the first job's.
    neighbour = store.files("n-2")
    final_lora = store.read("n.safetensors")

    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", READ_TOKEN)
        assert delete(store, "n")["code"] == "store"
    assert "history of me/loras keeps" in delete(store, "n")["warnings"][0]
    assert store.files("n") == {}
    assert store.files("n-2") == neighbour
    assert final_lora not in [content for _, content in store.hub.history("me/loras")]

    delete(store, "n-2")
    assert [path for path, _ in store.hub.history("me/loras") if path.endswith(".safetensors")] == []
    assert files_under(store.hub.repo("buckets")) == []


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.usefixtures("deployed")
def test_a_running_job_stops_and_writes_nothing_back(jobs, folder, is_in_place):
    async def delete_while_it_runs():
        running = jobs.start(folder, does=jobs.held_at(3), output_path=folder.url if is_in_place else None)
        await jobs.until(lambda: 2 in folder.checkpoints())
        request = {"action": "delete", "params": {"name": "n", "store": folder.url}}
        return await Worker(rp_handler.ACTIONS).handle({"id": "other", "input": request}), await running

    deleted, trained = asyncio.run(delete_while_it_runs())
    assert deleted["warnings"] == []
    assert "was deleted" in trained["error"]
    assert list(folder.folder.iterdir()) == []
    assert [name for name in files_under(jobs.disk) if not name.endswith(LOCKS)] == []


def test_a_lost_worker_stays_locked_out_and_the_name_is_free(jobs, folder, monkeypatch):
    monkeypatch.setattr("lorapod.run_state.erasure.STOP_SECONDS", 0)
    lost = StoredAttempt(id="lost", claim=4, fingerprint={"model": "another"})
    folder.write(lost.key, lost.dump())
    assert "did not answer" in delete(folder, "n")["warnings"][0]
    assert [json.loads(content)["claim"] for content in folder.files().values()] == [5]

    assert jobs(folder)["finished"]
    assert delete(folder, "n")["warnings"] == []
    assert list(folder.folder.iterdir()) == []
    assert files_under(jobs.disk / "output") == []


@pytest.mark.usefixtures("deployed")
def test_a_deployed_worker_keeps_nothing_however_a_request_ends(jobs, folder, tmp_path):
    marks = marked_photos(tmp_path / "marked")
    files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in (tmp_path / "marked").iterdir()}
    data = {"dataset_path": None, "dataset_files": files}
    jobs.request()

    def check(result, **expected):
        assert result | expected == result
        assert [name for name in files_under(jobs.disk) if not name.endswith(LOCKS)] == []

    check(jobs.unfinished(folder, same_worker=True, **data), code="gpu")
    check(jobs(folder, same_worker=True, **data), finished=True)
    assert marked_files(folder.folder, marks)
    check(jobs(folder, same_worker=True, **data), replayed=True)
    check(jobs(folder, same_worker=True, seed=1, **data), code="conflict")
    check(send(jobs.request(folder, same_worker=True, **data) | {"action": "inspect"}), status="success")


@pytest.mark.usefixtures("deployed")
def test_an_operator_can_ask_for_the_cache(jobs, folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_KEEP_JOB_FILES", "1")
    assert jobs(folder)["finished"]
    assert "output/n/n.safetensors" in files_under(jobs.disk)
    delete(folder, "n")
    assert [name for name in files_under(jobs.disk) if not name.endswith(LOCKS)] == []
