"""Deadlines, cost caps, stops and the receipt."""

import asyncio
import json
import math
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorapod.formats import events
from lorapod.process import supervisor
from lorapod.worker import deadline as deadlines
from lorapod.worker import progress
from lorapod.worker.deadline import Deadline, Pace
from lorapod.worker.train.lease import BEAT_SECONDS
from tests.support.media import photos
from tests.support.proxy import HANG
from tests.support.server import Server

ENDLESS = {"steps": 10**6, "save_every": 10**6, "sample_every": 10**6, "does": "time.sleep(0.02)"}
DEAF = "signal.signal(15, signal.SIG_IGN); time.sleep(600)"


def stopped(result, reason):
    assert (result["status"], result.get("finished"), result.get("stop_reason")) == ("success", False, reason), result
    return result


def test_a_deadline_returns_a_stored_lora_in_time_and_the_job_goes_on(jobs, s3, monkeypatch):
    """An upload takes two seconds, which is more than the margin and the guess."""
    monkeypatch.setenv("CHECKPOINT_BYTES", "2000000")
    monkeypatch.setenv("LORAPOD_MAX_SECONDS", "18")
    s3.proxy.bytes_per_second = 1e6
    first = stopped(jobs(s3, **ENDLESS), "deadline")
    step = first["steps_done"]
    assert (first["cost"]["seconds"] < 18, step > 1, s3.checkpoints()) == (True, True, [1, step])
    assert s3.read(first["loras"][0]["file"]) == Path(first["loras"][0]["path"]).read_bytes()
    assert json.loads(s3.read("result.json"))["stop_reason"] == "deadline"
    s3.proxy.bytes_per_second = None
    second = jobs(s3, steps=step + 2, max_seconds=3600)
    assert (second["resumed_from_step"], second["stop_reason"], second["cost"]["attempts"]) == (step, "completed", 2)


@pytest.mark.long_but("training")
@pytest.mark.parametrize("phase", ["store", "dataset", "weights", "training"])
def test_a_deadline_holds_in_whatever_phase_hangs(jobs, s3, hub, phase):
    params = {"does": DEAF}
    if phase == "store":
        s3.proxy.fault = lambda request: HANG
    elif phase == "dataset":
        s3.proxy.fault = lambda request: HANG if "photos" in request.path else None
        params["dataset_path"] = f"s3://{s3.bucket}/photos"
    elif phase == "weights":
        shutil.move("model", hub.repo("me/model"))
        hub.stall_on, params["model_path"] = "transformer/config.json", "me/model"
    result = stopped(jobs(s3, max_seconds=6, **params), "deadline")
    assert (result["loras"], result["steps_done"], result["cost"]["seconds"] < 6) == ([], 0, True)


@pytest.mark.long
def test_with_no_time_for_the_last_upload_the_result_is_what_the_store_holds(jobs, s3):
    jobs.unfinished(s3)
    s3.proxy.fault = lambda r: HANG if r.method == "PUT" and r.path.endswith(".safetensors") else None
    result = stopped(jobs(s3, max_seconds=10), "deadline")
    assert (result["steps_done"], result["loras"][0]["file"]) == (4, "n_000000004.safetensors")
    assert any("did not reach the store, and is on this worker at" in warning for warning in result["warnings"])


@pytest.mark.long
def test_a_cost_cap_counts_all_attempts_and_yields_only_to_a_higher_one(jobs, folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "3600")
    first = stopped(jobs(folder, **ENDLESS, max_cost_usd=9, max_seconds=600), "cost_cap")
    assert 0 < first["cost"]["usd"] == first["cost"]["total_usd"] < 9
    files = folder.files()
    for cap in (9, 5):
        again = stopped(jobs(folder, **ENDLESS, max_cost_usd=cap), "cost_cap")
        assert (again["loras"], "a higher one" in again["warnings"][0]) == (first["loras"], True)
    assert (folder.files(), jobs.launches) == (files, 1)
    other = str(photos(Path("other"), first=1))
    assert jobs(folder, **ENDLESS, max_cost_usd=9, dataset_path=other)["code"] == "conflict"
    more = stopped(jobs(folder, **ENDLESS, max_cost_usd=15), "cost_cap")
    assert more["resumed_from_step"] == first["steps_done"] < more["steps_done"]
    cost = more["cost"]
    assert cost["usd"] + first["cost"]["usd"] - 0.5 < cost["total_usd"] < 15
    assert (cost["price_source"], cost["usd_per_hour"], cost["attempts"]) == ("LORAPOD_USD_PER_HOUR", 3600, 2)
    assert cost["usd"] == pytest.approx(cost["seconds"]) == pytest.approx(sum(cost["phases"].values()))
    assert {"store", "dataset", "weights", "restoring", "starting", "uploading"} <= cost["phases"].keys()


def test_spend_is_stored_as_it_goes_and_a_lost_workers_counts(jobs, folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "3600")

    async def run():
        job = jobs.start(folder, max_cost_usd=20, does=jobs.held_at(0))
        await jobs.until(lambda: [attempt for attempt in jobs.attempts(folder) if attempt["seconds"] > 2])
        shutil.copytree(folder.folder, "lost", ignore=shutil.ignore_patterns(".*"))
        Path("go").touch()
        await job

    asyncio.run(run())
    (lost,) = (json.loads(path.read_text()) for path in Path("lost").rglob("attempt-*"))
    assert (lost["ended"], lost["beat_seconds"], BEAT_SECONDS < 60) == (None, 1, True)
    result = stopped(jobs("lost", max_cost_usd=lost["seconds"] + 3), "cost_cap")
    assert (jobs.launches, result["cost"]["total_usd"] - result["cost"]["usd"]) == (
        1,
        pytest.approx(lost["seconds"] + 1),
    )


def test_what_an_overlapping_attempt_spends_counts_too(jobs, folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "3600")

    async def run():
        job = jobs.start(folder, max_cost_usd=10**6, does=jobs.held_at(1))
        await jobs.until(lambda: jobs.launches)
        folder.write("resume/attempt-x.json", b'{"format": 1, "id": "x", "seconds": 1e6, "ended": "dataset"}')
        return await job

    assert stopped(asyncio.run(run()), "cost_cap")


def test_a_stop_spares_the_only_upload_that_can_still_arrive(jobs, s3):
    opened = threading.Event()
    s3.proxy.fault = lambda r: (r.path.endswith("2.checkpoint") and opened.wait(120) and None) or None

    async def run():
        job = jobs.start(s3, does=jobs.held_at(3))
        await jobs.until(lambda: any(seen.path.endswith(".checkpoint") for seen in s3.proxy.seen))
        signal.raise_signal(signal.SIGTERM)
        await jobs.until(lambda: len(list(jobs.disk.glob("output/n/.sending/*"))) == 2)
        opened.set()
        return await job

    assert (stopped(asyncio.run(run()), "terminated")["steps_done"], s3.checkpoints()) == (4, [2, 4])


def test_a_stalled_progress_update_does_not_make_the_result_late(jobs, folder, monkeypatch):
    async def never(*args):
        await asyncio.Event().wait()

    monkeypatch.setenv("RUNPOD_WEBHOOK_POST_OUTPUT", "http://127.0.0.1/unused")
    monkeypatch.setattr(progress, "_send", never)
    assert jobs(folder, max_seconds=5)["status"] == "success"


@pytest.mark.long_but("True-cancel")
@pytest.mark.parametrize("how", ["cancel", "sigterm"])
@pytest.mark.parametrize("deaf", [False, True])
def test_a_stop_tries_a_last_checkpoint_and_then_kills(jobs, s3, monkeypatch, how, deaf):
    if deaf:
        monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.5)

    async def run():
        job = jobs.start(s3, does=f"if step == 3: {DEAF}" if deaf else jobs.held_at(3))
        await jobs.until(s3.checkpoints)
        job.cancel() if how == "cancel" else signal.raise_signal(signal.SIGTERM)
        await asyncio.wait([job])
        return job

    job, step = asyncio.run(run()), 2 if deaf else 4
    assert job.cancelled() if how == "cancel" else stopped(job.result(), "terminated")["steps_done"] == step
    assert (s3.checkpoints()[-1], jobs.attempts(s3)[0]["ended"]) == (step, "terminated")
    assert json.loads(s3.read("result.json"))["steps_done"] == step


def test_the_time_that_is_held_back_follows_the_measurements(monkeypatch):
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: 100))
    deadline, uploads = Deadline(), []
    deadline.started = 0
    pace = Pace(lambda guess: max(uploads, default=guess))
    assert deadline.left() == math.inf
    deadline.limit(600, "deadline")
    deadline.limit(900, "cost_cap")
    deadline.write_seconds = lambda: 1
    assert (deadline.reason, deadline.left()) == ("deadline", 600 - 100 - 6.5 - 5)
    pace.add(events.Ready(trainable_parameters=100_000_000))
    assert pace.needed() == 0
    pace.add(events.Step(step=1, loss=1, seconds_per_step=3))
    assert pace.needed() == 2 * 3 + 1.5 + 2 * 9 + 1.5 * 36
    pace.add(events.Saved(step=1, final=False, seconds=2))
    uploads.append(100)
    assert pace.needed() == 2 * 3 + 1.5 + 2 * 2 + 1.5 * 100
    deadline.halt("terminated", supervisor.GRACE_SECONDS)
    assert (deadline.reason, deadline.left()) == ("terminated", 20)


class _RunPod(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.replies.pop(0)
        self.server.seen.append((self.path, self.headers["Authorization"]))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def runpod(monkeypatch, gpu):
    with Server(_RunPod) as server:
        server.seen = []
        monkeypatch.setenv("LORAPOD_RUNPOD_API_URL", f"{server.url}/v2")
        monkeypatch.setenv("RUNPOD_API_KEY", "the-runpod-key")
        monkeypatch.setenv("RUNPOD_POD_ID", "pod1")
        yield server


def test_the_price_comes_from_runpod(jobs, folder, runpod, monkeypatch):
    runpod.replies = [(200, {"cost": 2.5}), (503, {}), (200, {"price": {"secure": 1, "serverless": 4.5}})]
    pod = jobs(folder, name="pod")["cost"]
    monkeypatch.setenv("RUNPOD_ENDPOINT_ID", "ep")
    monkeypatch.setenv("RUNPOD_GPU_COUNT", "2")
    worker = jobs(folder, max_cost_usd=5)["cost"]
    assert [(c["usd_per_hour"], c["price_source"]) for c in (pod, worker)] == [
        (2.5, "runpod_pod"),
        (9, "runpod_catalog"),
    ]
    assert runpod.seen[0] == ("/v2/pods/pod1", "Bearer the-runpod-key")
    assert runpod.seen[2][0] == "/v2/catalog/gpus/NVIDIA%20H100%2080GB%20HBM3"


@pytest.mark.parametrize("reply", [(403, {}), (200, {"cost": None}), (200, {"cost": 0}), (200, [])])
def test_with_no_price_a_cap_is_refused_and_other_jobs_run(jobs, folder, runpod, reply):
    runpod.replies = [reply] * 2
    refused = jobs(folder, max_cost_usd=5)
    assert (refused["code"], "LORAPOD_USD_PER_HOUR" in refused["error"]) == ("invalid_request", True)
    assert (jobs.launches, folder.files()) == (0, {})
    cost = jobs(folder)["cost"]
    assert (cost["usd"], cost["price_source"], cost["total_usd"]) == (None, None, None)
