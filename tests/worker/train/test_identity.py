"""Different jobs of one name, on one worker, in one folder or in one store."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from lorapod.core.cancellation import StoppedError
from lorapod.stores.base import S3Account, StoreLocation
from lorapod.worker.storage.folder_guard import store_id
from lorapod.worker.train import captions, placement, prepare
from tests.support import lora_headers


def files_in(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def deployed(monkeypatch):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1/unused")
    monkeypatch.setenv("LORAPOD_STANDBY", "0")
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "1")
    monkeypatch.setenv("LORAPOD_DISK_IS_PERSISTENT", "1")


@pytest.mark.parametrize("written_by_format_1", [False, True])
def test_a_resumed_job_gets_nothing_that_another_customer_left_on_the_worker(jobs, written_by_format_1):
    jobs.unfinished("second")
    leave = "atomic_write(outputs.metrics, b'private'); atomic_write(outputs.captions / '0.txt', b'private')"
    jobs("first", sample_every=1, does=f"{leave}\nif step == 1: raise JobError('gpu', 'It broke.')")
    left = files_in(jobs.disk / "output")
    previews = [Path(path).name for path in left if path.endswith(".jpg")]
    assert len(previews) == 2
    if written_by_format_1:
        (jobs.disk / "output/n/.owner.json").unlink()

    result = jobs("second", same_worker=True)

    assert (result["resumed_from_step"], [sample["step"] for sample in result["samples"]]) == (4, [0, 6])
    stored = files_in("second")
    assert not any(name in str([result, stored]) for name in [*previews, "private"])
    assert not Path(result["output_path"], "n/captions").exists()
    if not written_by_format_1:
        assert left.items() <= files_in(jobs.disk / "output").items()


def test_a_folder_without_an_owner_file_resumes_but_its_previews_are_not_adopted(jobs):
    jobs.unfinished("first")
    (jobs.disk / "output/n/.owner.json").unlink()
    jobs.unfinished("second", at=5, same_worker=True)
    result = jobs("second", same_worker=True)
    assert [sample["step"] for sample in result["samples"]] == [6]
    assert b"Stored step 2" not in Path("second/n/log.txt").read_bytes()


def test_buckets_of_one_name_are_told_apart_by_server_and_keys(monkeypatch):
    bucket = StoreLocation(kind="s3", root="loras")
    account = S3Account(key_id="a", secret="s", endpoint="https://one.example", public_only=True)
    accounts = [None, account, replace(account, key_id="b"), replace(account, endpoint="https://two.example")]
    ids = {store_id(replace(bucket, account=account)) for account in accounts}
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://one.example")
    assert len(ids | {store_id(bucket)}) == 5


def test_a_job_that_takes_a_free_name_inherits_nothing_even_where_nothing_is_deleted(jobs, folder):
    jobs.unfinished(folder, at=1, seed=1, sample_prompts=["theirs", "theirs too"])
    theirs = {key: data for key, data in folder.files().items() if key.startswith("samples/")}
    folder.write("captions/0.txt", b"theirs")
    jobs.unfinished(folder)
    for key, data in theirs.items():  # as on the Hub
        folder.write(key, data)

    result = jobs(folder)

    assert [sample["step"] for sample in result["samples"]] == [0, 6]
    assert not theirs.keys() & {sample["file"] for sample in result["samples"]}
    assert folder.read("captions/0.txt") is None
    assert folder.read("log.txt").count(b"Starting n") == result["cost"]["attempts"] == 2


def test_a_job_that_stops_before_its_weights_are_compared_returns_no_lora(jobs, folder, monkeypatch):
    jobs.unfinished(folder)
    stored_result = folder.read("result.json")
    monkeypatch.setattr(prepare, "provide_weights", mock.AsyncMock(side_effect=StoppedError))
    result = jobs(folder, model_path="someone/else")
    assert (result["loras"], result["samples"], result["steps_done"], result["report"]) == ([], [], 0, None)
    assert folder.read("result.json") == stored_result


@pytest.mark.parametrize("has_owner_file", [True, False])
def test_a_shared_output_path_keeps_another_jobs_finished_lora(jobs, has_owner_file):
    jobs.unfinished("second", trigger_word="mine")
    assert jobs("first", output_path="shared", trigger_word="private")["finished"]
    if not has_owner_file:
        Path("shared/n/.owner.json").unlink()
    before = files_in("shared")
    result = jobs("second", output_path="shared", trigger_word="mine")
    assert result["code"] == "conflict"
    assert "private" not in result["error"]
    assert files_in("shared") == before


@pytest.mark.usefixtures("deployed")
def test_a_deployed_worker_shares_no_folder_between_stores(jobs):
    assert jobs("first", output_path="shared")["finished"]
    before = files_in("shared") | files_in("first")
    results = [jobs("second", output_path="shared"), jobs("second", output_path="first"), jobs(output_path="shared")]
    assert [result["code"] for result in [*results, jobs("shared")]] == ["conflict"] * 4
    assert files_in("shared") | files_in("first") == before
    assert not Path("second").exists()


def test_a_local_job_may_change_its_store_but_not_while_it_runs(jobs):
    async def both():
        first = jobs.start("first", output_path="shared", does=jobs.held_at(0))
        await jobs.until(lambda: jobs.launches)
        second = await jobs.start("second", output_path="shared")
        Path("go").touch()
        return await first, second

    first, second = asyncio.run(both())
    assert (first["finished"], second["code"]) == (True, "conflict")
    assert jobs("second", output_path="shared", steps=7)["resumed_from_step"] == 6


@pytest.mark.usefixtures("deployed")
def test_a_deployed_job_keeps_its_only_copy_on_a_network_volume_or_is_refused(jobs, monkeypatch, tmp_path):
    monkeypatch.delenv("LORAPOD_DISK_IS_PERSISTENT")
    mounts = {"/": "overlay", tmp_path / "volume": "xfs", tmp_path / "nfs": "nfs4", tmp_path / "nfs/tmp": "tmpfs"}
    mounts[tmp_path / "models/huggingface-cache"] = "fuse"  # a /runpod-volume that holds only cached models
    table = "".join(f"device {path} {kind} rw 0 0\n" for path, kind in mounts.items())
    moosefs = f"mfs#euro-3.runpod.net:9421 {tmp_path}/runpod-volume fuse rw,user_id=0,group_id=0 0 0\n"
    Path("mounts").write_text(table + moosefs)
    monkeypatch.setattr(placement, "MOUNT_TABLE", tmp_path / "mounts")
    Path("nfs").mkdir()
    Path("nfs/link").symlink_to(tmp_path / "volume")
    for place in ("own", "volume/loras", "models/loras", "nfs/tmp/loras", "nfs/link"):
        for result in (jobs(place), jobs(output_path=place)):
            assert result["code"] == "invalid_request"
            assert "LORAPOD_DISK_IS_PERSISTENT=1" in result["error"]
        assert not Path(place).exists()
    assert jobs.launches == 0
    assert jobs("nfs/loras")["finished"]
    assert jobs("runpod-volume/loras")["finished"]


def test_an_endpoints_id_in_the_shell_does_not_make_a_laptop_a_deployed_worker(jobs, monkeypatch):
    monkeypatch.setenv("RUNPOD_ENDPOINT_ID", "the-endpoint-that-this-laptop-calls")
    assert jobs()["finished"]


@pytest.mark.usefixtures("deployed")
def test_a_request_cannot_read_what_a_shared_worker_keeps_for_other_jobs(jobs, monkeypatch):
    monkeypatch.setenv("LORAPOD_KEEP_JOB_FILES", "1")
    assert jobs("first")["finished"]
    second = jobs("second", same_worker=True)
    lora = jobs.disk / "output/n/n.safetensors"
    preview = next(Path(second["output_path"]).glob("n/samples/*"))
    Path("link").symlink_to(lora.parent)
    for params in (
        {"dataset_path": str(lora.parent)},
        {"dataset_path": str(jobs.disk)},
        {"dataset_path": "link"},
        {"mask_path": str(preview.parent)},
        {"dataset_path": str(jobs.disk / ".lorapod/scratch")},
        {"config": {"network": {"pretrained_lora_path": str(lora)}}},
    ):
        result = jobs("third", same_worker=True, name="other", **params)
        assert "keeps for other jobs" in result["error"], params
    assert jobs.launches == 2
    lora_headers.save("first/n/n.safetensors", lora_headers.lora())
    stored = {"device": "cpu", "network": {"pretrained_lora_path": "first/n/n.safetensors"}}
    assert jobs("third", same_worker=True, name="other", config=stored)["finished"]


def test_a_token_in_a_caption_is_in_no_stored_file_and_the_job_resumes(jobs, folder, monkeypatch):
    token = "hf_" + "t0ken" * 7
    Path("data/0.txt").write_text(f"{'x' * 480} {token}")
    Path("data/1.txt").unlink()

    async def read_off_a_screenshot(items, *args):
        return dict.fromkeys(items, f"a screen with {token}")

    monkeypatch.setattr(captions, "write_captions", read_off_a_screenshot)
    params = {"caption": "missing", "sample_prompts": None}
    copy_job_file = "atomic_write(outputs.job_file, process.model_dump_json().encode())"
    jobs.unfinished(folder, **params)
    result = jobs(folder, does=copy_job_file, **params)
    assert result["resumed_from_step"] == 4
    files = folder.files()
    assert b"[redacted]" in files["resume/captions.json"]
    assert b"[redacted]" in files["config.yaml"]
    assert [key for key, data in files.items() if b"hf_t0ken" in data] == []
    assert "hf_t0ken" not in json.dumps(result)
