"""The whole watchdog, on a fake clock, with a store in memory and a job that follows a script."""

import asyncio
import json
import math
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from lorapod.core.clock import Clock
from lorapod.core.errors import JobError, Reason
from lorapod.core.results import error_result
from lorapod.core.settings import Settings
from lorapod.formats.pod_order import JOB_ENDS_BEFORE_CAP_SECONDS, PodOutcome, PodRequest, RecoveredSave
from lorapod.pod.watchdog import KILL_AFTER_SECONDS, LOG_READING_SECONDS, PodWatchdog

FINISHED = {"status": "success", "finished": True}
STOPPED = {"status": "success", "finished": False, "stop_reason": "terminated"}
UNSTORED = error_result(JobError("store", "Any words.", Reason.LORA_NOT_STORED))


def write_lora(name, step, *, folder=None, value=1.0):
    """Put a LoRA of the job "n" into its output folder."""
    folder = folder or Settings.from_env().workspace / "output/n"
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {"x.lora_B.weight": np.full(1, value, np.float32)}
    safetensors.numpy.save_file(tensors, folder / name, {"training_info": json.dumps({"step": step})})


def recovered_save(store, order):
    return RecoveredSave.model_validate_json(store.files[order.recovered_key]).save


class MemoryStore:
    location = SimpleNamespace(kind="folder")
    job_url = "memory"

    def __init__(self):
        self.files = {}
        self.is_read_only = False

    async def read(self, keys):
        return {key: self.files[key] for key in keys if key in self.files}

    async def keys(self, folder):
        return [key for key in self.files if key.rpartition("/")[0] == folder]

    async def put(self, files):
        if self.is_read_only:
            raise JobError("store", "The store is read-only.")
        self.files |= files


class ScriptedJob:
    """A job that takes `seconds` and gives `result`. Its store has its saves up to step 2."""

    folder = Path("job")

    def __init__(self, clock, result, *, seconds=10, makes_steps=True, obeys_sigterm=True, on_start=lambda: None):
        self._clock = clock
        self._seconds = seconds
        self._makes_steps = makes_steps
        self._obeys_sigterm = obeys_sigterm
        self._on_start = on_start
        self._ends_at = 0
        self._result = result
        self.requests = []
        self.signal_times = {}

    def start(self, job, *, queue_lock):
        self.requests.append(job["input"])
        self._ends_at = self._clock.elapsed + self._seconds
        self._on_start()

    def is_alive(self):
        return self._clock.elapsed < self._ends_at

    def signal(self, number):
        self.signal_times[number] = self._clock.elapsed
        if number == signal.SIGTERM and self._obeys_sigterm:
            self._ends_at = self._clock.elapsed
            self._result = dict(STOPPED)

    def progress(self):
        if not self.requests:
            return None
        return {"phase": "training", "step": int(self._clock.elapsed) if self._makes_steps else 0, "stored_step": 2}

    def result(self):
        return None if self.is_alive() else self._result


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def run_pod(store, clock, monkeypatch):
    """Run a pod to its end. Return whether it keeps its disk, and the outcome that it left in the store."""

    monkeypatch.setattr("lorapod.pod.watchdog.ask_runpod_for_age", clock.monotonic)

    def run_pod(order, job, **params):
        store.files[order.request_key] = PodRequest(input={"params": params}).dump()
        if order.start_command:  # The command is a real process, and the fake clock would run ahead of it.
            order = order.model_copy(update={"created": time.time()})
            keeps_disk = asyncio.run(PodWatchdog(order, Settings.from_env(), store, job, Clock()).run())
        else:
            keeps_disk = clock.run(PodWatchdog(order, Settings.from_env(), store, job, clock).run())
        stored = store.files.get(order.outcome_key)
        return SimpleNamespace(keeps_disk=keeps_disk, outcome=stored and PodOutcome.model_validate_json(stored))

    return run_pod


def test_a_job_that_makes_steps_runs_past_the_idle_limit_and_its_result_is_stored(run_pod, make_order, clock):
    job = ScriptedJob(clock, FINISHED | {"url": "https://signed.example"}, seconds=150)

    pod = run_pod(make_order(keeps_disk=True), job)

    assert not pod.keeps_disk
    assert pod.outcome == PodOutcome(result=FINISHED, reason=None, ended=clock.now())
    assert job.signal_times == {}


def test_an_idle_job_is_stopped_and_fails(run_pod, make_order, clock):
    job = ScriptedJob(clock, FINISHED, seconds=math.inf, makes_steps=False)

    pod = run_pod(make_order(idle_seconds=120), job)

    assert 120 < job.signal_times[signal.SIGTERM] < 123
    assert pod.outcome.reason == "idle"
    assert pod.outcome.result["code"] == "trainer"
    assert "made no progress for 2 minutes" in pod.outcome.result["error"]


def test_a_jobs_failure_is_stored_and_the_job_is_not_run_again(run_pod, make_order, clock):
    failure = error_result(JobError("gpu", "It broke."))
    job = ScriptedJob(clock, failure)

    pod = run_pod(make_order(keeps_disk=True), job)

    assert not pod.keeps_disk
    assert pod.outcome.result == failure
    assert len(job.requests) == 1


@pytest.mark.parametrize("clock_error", [-600, 0, 600])
def test_a_job_is_stopped_at_the_pods_time_limit_whatever_its_clock_says(run_pod, make_order, clock, clock_error):
    order = make_order(ends=clock.now() + 100)
    clock.error = clock_error
    clock.sleep(30)
    job = ScriptedJob(clock, FINISHED, seconds=math.inf)

    pod = run_pod(order, job)

    assert job.requests[0]["params"]["max_seconds"] == 70
    assert 100 <= job.signal_times[signal.SIGTERM] < 102
    assert pod.outcome.result["stop_reason"] == "deadline"
    assert pod.outcome.ended == pytest.approx(order.created + clock.elapsed)


@pytest.mark.parametrize("clock_error", [-600, 600])
def test_a_job_that_hangs_is_killed_in_time_for_the_pod_to_end_under_its_cap(run_pod, make_order, clock, clock_error):
    clock.error = clock_error
    clock.sleep(60)
    job = ScriptedJob(clock, FINISHED, seconds=math.inf, obeys_sigterm=False)

    pod = run_pod(make_order(usd_per_hour=36, usd_left=2), job, max_cost_usd=2)

    assert pod.outcome.reason == "cost_cap"
    assert 130 < clock.elapsed < 170


def test_a_job_that_ignores_a_clients_stop_is_killed(run_pod, make_order, clock, store):
    order = make_order()

    def cancel():
        store.files[order.stop_key] = b""

    job = ScriptedJob(clock, FINISHED, seconds=math.inf, obeys_sigterm=False, on_start=cancel)

    pod = run_pod(order, job)

    grace = job.signal_times[signal.SIGKILL] - job.signal_times[signal.SIGTERM]
    assert grace == pytest.approx(KILL_AFTER_SECONDS, abs=0.5)
    assert pod.outcome.result is None
    assert pod.outcome.reason == "terminated"


def test_no_job_starts_once_the_pods_start_has_used_up_the_cap(run_pod, make_order, clock):
    clock.sleep(900)
    job = ScriptedJob(clock, FINISHED)

    pod = run_pod(make_order(usd_per_hour=4), job, max_cost_usd=1)

    assert job.requests == []
    assert pod.outcome.reason == "cost_cap"


def test_no_job_starts_on_a_pod_that_was_cancelled_while_it_started(run_pod, make_order, clock, store):
    order = make_order()
    store.files[order.stop_key] = b""
    job = ScriptedJob(clock, FINISHED)

    assert run_pod(order, job).outcome.reason == "terminated"
    assert job.requests == []


def test_a_restarted_pod_does_not_repeat_its_work(run_pod, make_order, clock):
    job = ScriptedJob(clock, FINISHED)
    first = run_pod(make_order(), job)

    assert run_pod(make_order(), job) == first
    assert len(job.requests) == 1


@pytest.mark.parametrize("result", [UNSTORED, STOPPED, None])
@pytest.mark.parametrize("name", ["n.safetensors", "n_000000006.safetensors"])
def test_a_save_that_the_store_does_not_take_keeps_the_pod_however_the_job_ended(
    run_pod, make_order, clock, store, result, name
):
    write_lora(name, 6)
    store.is_read_only = True
    job = ScriptedJob(clock, result)

    pod = run_pod(make_order(keeps_disk=True), job)

    assert pod.keeps_disk
    assert pod.outcome is None
    assert len(job.requests) == 1
    assert clock.elapsed < 11


def test_a_pod_whose_saves_are_all_stored_is_not_kept_when_the_store_fails_later(run_pod, make_order, clock, store):
    write_lora("n_000000002.safetensors", 2)
    store.is_read_only = True

    assert not run_pod(make_order(keeps_disk=True), ScriptedJob(clock, None)).keeps_disk


def test_the_lora_of_a_job_that_crashed_is_uploaded_to_a_folder_of_the_pods_own(run_pod, make_order, clock, store):
    for expert in ("high", "low"):
        write_lora(f"n_000000004_{expert}_noise.safetensors", 4)
        write_lora(f"n_000000005_{expert}_noise.safetensors", 5, value=math.nan)
    write_lora("n_high_noise.safetensors", 6)  # The crash came before its other half.
    order = make_order(keeps_disk=True)

    assert not run_pod(order, ScriptedJob(clock, None)).keeps_disk

    save = recovered_save(store, order)
    assert (save.step, save.final, [lora.expert for lora in save.loras]) == (4, False, ["high_noise", "low_noise"])
    uploaded = [key for key in store.files if key.endswith(".safetensors")]
    assert uploaded == [f"recovered/r1/{lora.file}" for lora in save.loras]


@pytest.mark.parametrize("is_read_only", [False, True])
def test_earlier_loras_that_a_finished_job_could_not_store_are_uploaded_or_keep_the_pod(
    run_pod, make_order, clock, store, is_read_only
):
    for step in (1, 3, 4):
        write_lora(f"n_{step:09d}.safetensors", step)
    write_lora("n.safetensors", 6)
    store.files = dict.fromkeys(["resume/000000002.checkpoint", "n_000000004.safetensors", "n.safetensors"], b"")
    store.is_read_only = is_read_only
    order = make_order(keeps_disk=True)

    pod = run_pod(order, ScriptedJob(clock, FINISHED | {"steps_done": 6}))

    assert pod.keeps_disk == is_read_only
    if not is_read_only:
        assert [key for key in store.files if "recovered" in key] == ["recovered/r1/n_000000003.safetensors"]
        assert "n/recovered/r1/" in pod.outcome.result["warnings"][0]


def test_under_validation_a_recovered_save_names_each_experts_best_lora(run_pod, make_order, clock, store):
    for expert in ("high", "low"):
        write_lora(f"n_000000002_{expert}_noise.safetensors", 2)
        write_lora(f"n_{expert}_noise.safetensors", 6)
    likeness = {0: 0.3, 2: 0.7, 6: 0.5, 8: 0.9}
    rows = [{"step": step, "validation_loss": 1, "likeness": value, "copying": 0} for step, value in likeness.items()]
    (Settings.from_env().workspace / "output/n/metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    order = make_order(keeps_disk=True)

    run_pod(order, ScriptedJob(clock, UNSTORED))

    picks = recovered_save(store, order).picks
    assert [lora.file for lora in picks] == [f"n_000000002_{name}_noise.safetensors" for name in ("high", "low")]
    assert all(order.recovered_folder + lora.file in store.files for lora in picks)


def test_a_restarted_pod_uploads_its_lora_without_training_even_past_its_limits(run_pod, make_order, clock, store):
    write_lora("n.safetensors", 6)
    order = make_order(keeps_disk=True, usd_per_hour=4, usd_left=1, ends=clock.now() + 100)
    store.files[order.recover_key] = b""
    clock.sleep(1000)
    job = ScriptedJob(clock, FINISHED)

    pod = run_pod(order, job)

    assert not pod.keeps_disk
    assert pod.outcome is not None
    assert job.requests == []
    assert recovered_save(store, order).final


def test_on_a_network_volume_the_job_gets_a_folder_that_goes_once_it_is_stored(run_pod, make_order, clock, store):
    order = make_order(keeps_disk=True, uses_network_volume=True)
    folder = Settings.from_env().volume / "lorapod/pods/r1"
    job = ScriptedJob(clock, UNSTORED, on_start=lambda: write_lora("n.safetensors", 6, folder=folder / "n"))

    assert not run_pod(order, job).keeps_disk

    assert job.requests[0]["params"]["output_path"] == str(folder)
    assert recovered_save(store, order).step == 6
    assert not folder.exists()


def test_a_folder_that_is_not_the_pods_own_is_neither_uploaded_nor_kept(run_pod, make_order, clock, store):
    write_lora("n.safetensors", 6)
    order = make_order(keeps_disk=False)

    pod = run_pod(order, ScriptedJob(clock, UNSTORED))

    assert not pod.keeps_disk
    assert pod.outcome.result == UNSTORED
    assert order.recovered_key not in store.files


def test_a_pod_that_cannot_store_its_outcome_waits_for_its_log_to_be_read(run_pod, make_order, clock, store):
    store.is_read_only = True

    pod = run_pod(make_order(), ScriptedJob(clock, FINISHED, seconds=5))

    assert not pod.keeps_disk
    assert clock.elapsed == pytest.approx(5 + LOG_READING_SECONDS, abs=0.5)


@pytest.mark.parametrize(
    ("command", "idle_seconds", "cause"),
    [("exit 7", 60, "runpod.start_command"), ("sleep 1000", 0.06, "made no progress for 0.001 minutes")],
)
def test_a_start_command_that_fails_or_hangs_ends_the_pod(run_pod, make_order, clock, command, idle_seconds, cause):
    job = ScriptedJob(clock, FINISHED, seconds=0)

    pod = run_pod(make_order(start_command=command, idle_seconds=idle_seconds), job)

    assert not pod.keeps_disk
    assert cause in pod.outcome.result["error"]
    assert job.requests == []


def test_the_time_of_the_start_command_counts_against_the_cap(run_pod, make_order, clock):
    job = ScriptedJob(clock, FINISHED, seconds=0)

    run_pod(make_order(start_command="sleep 0.3", usd_per_hour=3600), job, max_cost_usd=1000)

    assert job.requests[0]["params"]["max_cost_usd"] <= 1000 - JOB_ENDS_BEFORE_CAP_SECONDS - 0.3
