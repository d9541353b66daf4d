"""Uploads beside training, on stores that are slow, down or missing."""

import asyncio
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import rp_handler
from lorapod.core.redact import Redactor
from lorapod.worker.dispatch import Worker
from lorapod.worker.storage import job_log, uploader
from lorapod.worker.storage.lease import FENCE_SECONDS
from lorapod.worker.train import budget, session


def uploads(store):
    """Return the steps of the checkpoints that were sent."""
    sent = [r.path for r in store.proxy.seen if r.method == "PUT" and r.path.endswith(".checkpoint")]
    return [int(path[-20:-11]) for path in sent]


def test_a_store_that_cannot_be_written_fails_before_training(jobs, s3):
    s3.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    result = jobs(s3)
    assert result["code"] == "store"
    assert "HTTP 403" in result["error"]
    assert jobs.launches == 0


def test_training_never_waits_and_a_newer_checkpoint_replaces_a_waiting_one(jobs, s3, monkeypatch):
    monkeypatch.setenv("LORAPOD_UPLOAD_SECONDS", "0")
    opened = threading.Event()

    def hold_checkpoints(request):
        if request.path.endswith(".checkpoint"):
            opened.wait(120)

    s3.proxy.fault = hold_checkpoints

    async def run():
        job = jobs.start(s3, steps=12, does=f"{jobs.held_at(3, 'first')}\n{jobs.held_at(11)}")
        await jobs.until(lambda: uploads(s3))
        Path("first").touch()
        await jobs.until(
            lambda: (
                not (jobs.disk / "output/n/resume/000000006.checkpoint").exists()
                and (jobs.disk / "output/n/resume/000000010.checkpoint").exists()
            )
        )
        await jobs.until(lambda: list(jobs.disk.glob("output/n/.sending/*/000000010.checkpoint")))
        assert uploads(s3) == [2]
        opened.set()
        await jobs.until(lambda: 10 in s3.checkpoints() and not any((jobs.disk / "output/n/.sending").iterdir()))
        Path("go").touch()
        return await job

    assert asyncio.run(run())["finished"]
    assert uploads(s3) == [2, 10, 12]
    assert stored_steps(s3) == [2, 4, 6, 8, 10]
    assert s3.checkpoints() == [12]
    assert not (jobs.disk / "output/n/.sending").exists()


def test_the_last_save_does_not_wait_for_an_earlier_one(jobs, s3):
    s3.proxy.fault = lambda request: "hang" if request.path.endswith("2.checkpoint") else None

    async def run():
        job = jobs.start(s3, does=jobs.held_at(3))
        await jobs.until(lambda: uploads(s3))
        Path("go").touch()
        return await job

    assert asyncio.run(run())["finished"] is True
    assert uploads(s3) == [2, 6]
    assert s3.checkpoints() == [6]


def test_a_final_save_that_is_announced_again_does_not_restart_the_upload_of_its_checkpoint(jobs, s3, monkeypatch):
    again = "def preview():\n    while step == 6 and not Path(%r).exists(): time.sleep(0.01)\n    if step: save(False)"
    monkeypatch.setenv("AT_START", again % str(Path("go").absolute()))
    announced_again = threading.Event()
    real_finish = uploader.Uploader.finish
    monkeypatch.setattr(uploader.Uploader, "finish", lambda self: real_finish(self) or announced_again.set())

    def hold_the_final_checkpoint(request):
        if request.method == "PUT" and request.path.endswith("6.checkpoint"):
            Path("go").touch()
            announced_again.wait(120)

    s3.proxy.fault = hold_the_final_checkpoint
    result = jobs(s3)
    assert (result["finished"], uploads(s3).count(6), s3.checkpoints()[-1]) == (True, 1, 6)


def test_loras_that_pile_up_lengthen_the_margin_before_a_deadline(jobs, s3, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(uploader, "time", SimpleNamespace(monotonic=lambda: clock.now))
    real_pace = session.Pace
    estimates = []
    monkeypatch.setattr(
        session, "Pace", lambda estimate, **rest: estimates.append(estimate) or real_pace(estimate, **rest)
    )
    opened = threading.Event()

    def slow_store(request):
        if request.method == "PUT" and request.path.endswith("n_000000002.safetensors"):
            clock.now = 100
        elif request.path.endswith(".safetensors"):
            opened.wait(120)

    s3.proxy.fault = slow_store

    async def run():
        job = jobs.start(s3, steps=12, does=f"{jobs.held_at(3, 'first')}\n{jobs.held_at(11)}")
        await jobs.until(s3.checkpoints)
        Path("first").touch()
        await jobs.until(lambda: list(jobs.disk.glob("output/n/.sending/*/n_000000010.safetensors")))
        seconds = estimates[0](100)
        opened.set()
        Path("go").touch()
        assert (await job)["finished"]
        return seconds

    assert asyncio.run(run()) == 500  # the next save, and those of steps 4, 6, 8 and 10


def stored_steps(store):
    return sorted(int(key[2:11]) for key in store.versions() if key.startswith("n_"))


def test_every_periodic_and_previewed_lora_is_stored_and_only_checkpoints_are_skipped(jobs, any_store):
    by_the_clock = [1, 2, 3, 4, 38]
    does = f"time.sleep(0.03)\nif step in {by_the_clock}: save(new=True)"
    result = jobs(any_store, steps=40, save_every=5, sample_every=13, does=does)
    assert result["finished"]
    assert [sample["step"] for sample in result["samples"]] == [0, 13, 26, 39, 40]
    steps = stored_steps(any_store)
    assert [step for step in steps if step not in by_the_clock] == [5, 10, 13, 15, 20, 25, 26, 30, 35, 39]
    assert len(set(steps) & set(by_the_clock)) <= (1 if any_store.kind == "hf" else 2)
    assert any_store.checkpoints()[-1] == 40
    assert len(any_store.checkpoints()) <= 2
    if any_store.kind == "s3":
        assert len(uploads(any_store)) <= 2
    if any_store.kind == "hf":
        assert list(any_store.hub.commits) == ["me/loras"]
        assert len(any_store.hub.commits["me/loras"]) <= 11


def test_a_limit_on_periodic_loras_is_obeyed_and_a_folder_gets_every_checkpoint(jobs, folder):
    async def run():
        config = {"device": "cpu", "save": {"max_step_saves_to_keep": 2}}
        job = jobs.start(folder, steps=10, does=f"{jobs.held_at(3, 'first')}\n{jobs.held_at(9)}", config=config)
        await jobs.until(lambda: folder.checkpoints() == [2])
        Path("first").touch()
        await jobs.until(lambda: 8 in folder.checkpoints())
        assert [path.name for path in jobs.disk.glob("output/n/n_*")] == ["n_000000008.safetensors"]
        Path("go").touch()
        return await job

    assert asyncio.run(run())["finished"]
    assert stored_steps(folder) == [6, 8]
    assert folder.checkpoints() == [10]


@pytest.mark.parametrize("fault", ["refuses the heartbeat", "fails on large files"])
def test_a_job_whose_store_takes_nothing_saves_and_stops(jobs, s3, monkeypatch, fault):
    monkeypatch.setattr(budget, "HEARTBEAT_SECONDS", 0.5)
    if fault == "fails on large files":
        monkeypatch.setenv("LORAPOD_MAX_UNSTORED_SECONDS", "1")
    updates = []

    def fail(request):
        if fault == "refuses the heartbeat":
            return 403 if request.method == "PUT" else None
        return (503, {"Retry-After": "0.1"}) if request.path.endswith(".safetensors") else None

    async def run():
        request = jobs.request(s3, steps=99, does=f"{jobs.held_at(3)}\n{jobs.held_at(6, 'never')}")
        job = asyncio.create_task(Worker(rp_handler.ACTIONS).handle({"id": "job", "input": request}, updates.append))
        await jobs.until(s3.checkpoints)
        assert (updates[-1]["stored_step"], updates[-1]["unstored_seconds"]) == (2, 0)
        s3.proxy.fault = fail
        if fault == "fails on large files":
            Path("go").touch()
        return await job

    result = asyncio.run(run())
    step = 4 if fault == "refuses the heartbeat" else 7
    assert (result["code"], result["reason"]) == ("store", "lora_not_stored")
    assert f"is on this worker at {jobs.disk}/output/n/n_{step:09d}.safetensors" in result["error"]
    assert (jobs.disk / f"output/n/resume/{step:09d}.checkpoint").exists()
    assert updates[-1]["stored_step"] == 2
    if fault == "fails on large files":
        assert updates[-1]["unstored_seconds"] >= 1


def test_an_outage_warns_and_training_continues(jobs, s3, monkeypatch):
    monkeypatch.setenv("LORAPOD_RETRY_SECONDS", "0")
    monkeypatch.setattr(uploader, "RETRY_PAUSE_SECONDS", 0.1)

    async def run():
        job = jobs.start(s3, does=f"{jobs.held_at(1, 'first')}\n{jobs.held_at(5)}")
        await jobs.until(lambda: jobs.launches)
        s3.proxy.fault = lambda request: (503, {"Retry-After": "0.1"})
        before = len(s3.proxy.seen)
        Path("first").touch()
        await jobs.until(lambda: len(s3.proxy.seen) > before + 6 and list(jobs.disk.glob("output/n/n_*4.*")))
        s3.proxy.fault = lambda request: None
        await jobs.until(lambda: s3.checkpoints() == [4])
        Path("go").touch()
        return await job

    result = asyncio.run(run())
    assert result["finished"] is True
    assert s3.checkpoints() == [6]
    assert [warning for warning in result["warnings"] if "store" in warning] == [
        "A call to the store failed (HTTP 503). The job continued."
    ]


def test_a_final_upload_that_fails_says_where_the_file_is_and_nothing_is_lost(jobs, s3, monkeypatch):
    monkeypatch.setenv("LORAPOD_RETRY_SECONDS", "0.5")
    monkeypatch.setitem(FENCE_SECONDS, "s3", 2)
    s3.proxy.fault = lambda r: (500, {"Retry-After": "0.1"}) if r.path.endswith(".safetensors") else None
    result = jobs(s3)
    path = jobs.disk / "output" / "n" / "n.safetensors"
    assert result["code"] == "store"
    assert f"is on this worker at {path}." in result["error"]
    assert path.exists()
    s3.proxy.fault = lambda request: None
    again = jobs(s3, same_worker=True)
    assert again["resumed_from_step"] == 6
    assert [sample["step"] for sample in again["samples"]] == [0, 6]
    assert s3.read("n.safetensors") == path.read_bytes()
    assert stored_steps(s3) == [2, 4]
    assert s3.checkpoints()[-1] == 6


def test_a_stored_lora_is_returned_whatever_else_fails(jobs, s3):
    s3.proxy.fault = lambda r: 403 if r.method == "PUT" and r.path.endswith((".checkpoint", "result.json")) else None
    result = jobs(s3)
    assert result["finished"] is True
    assert "url" in result["loras"][0]
    warnings = " ".join(result["warnings"])
    assert "but its checkpoint is not" in warnings
    assert "result.json is not in the store" in warnings


def test_a_nan_loss_leaves_the_last_good_save_in_the_store(jobs, s3):
    result = jobs(s3, does="if step == 5: raise JobError('diverged', 'The loss became nan.')")
    assert result["code"] == "diverged"
    assert s3.checkpoints()[-1] == 4
    assert jobs.launches == 1
    assert s3.read("n_000000004.safetensors")


def test_a_deployed_job_needs_a_store(jobs, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1/unused")
    (tmp_path / "volume").mkdir()
    refused = jobs()
    assert refused["code"] == "invalid_request"
    assert "LORAPOD_STORE" in refused["error"]
    assert jobs.launches == 0
    assert not jobs.disk.exists()
    assert list((tmp_path / "volume").iterdir()) == []
    assert jobs(job={"job_id": "local_test"})["finished"]
    monkeypatch.setenv("LORAPOD_STORE", "operators")
    monkeypatch.setenv("LORAPOD_DISK_IS_PERSISTENT", "1")
    result = jobs()
    assert result["loras"][0]["path"] == str(tmp_path / "operators" / "n" / "n.safetensors")


@pytest.mark.long_but("True")
@pytest.mark.parametrize("private", [True, False])
def test_push_to_hub(jobs, folder, make_store, monkeypatch, private):
    hub = make_store("hf").hub
    config = {"save": {"push_to_hub": True, "hf_repo_id": "me/cat", "hf_private": private}}
    result = jobs(folder, config=config, does="assert not process.save.push_to_hub")
    assert result["pushed_to"] == "hf://me/cat"
    assert ("me/cat" in hub.private) == private
    assert hub.commits == {"me/cat": [["n.safetensors", result["samples"][-1]["file"], "README.md"]]}
    assert json.loads(folder.read("result.json"))["finished"]
    monkeypatch.setenv("HF_TOKEN", "a-read-token")
    assert jobs(folder, config=config, name="other")["code"] == "store"
    assert jobs.launches == 1
    assert f"The LoRA is complete and is saved in {folder.url}/n," in jobs(folder, config=config)["error"]


def test_a_long_log_keeps_its_start_and_its_end(monkeypatch):
    monkeypatch.setattr(job_log, "MAX_BYTES", 1000)
    log = job_log.JobLog(Redactor())
    for number in range(500):
        log.add(f"line {number}")
    text = log.appended_to(b"first\n")
    assert text[:6] == b"first\n"
    assert text[-9:] == b"line 499\n"
    assert b"[...]" in text
    assert len(text) <= 1000
