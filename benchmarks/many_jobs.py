"""Submit and follow many jobs from one process, and measure that process with all its helpers.

Run it with `python -m benchmarks.many_jobs`. This process is RunPod, S3 and the workers, and the app is its child.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from lorapod.client.job_records import JobRecord, JobRequests, JobRun
from lorapod.client.store_access import StoreAccess
from tests.client.fakes import STEPS, FakeClock, FakeStore
from tests.support.cloud import RunPod
from tests.support.cloud.machines import kill_all_with
from tests.support.media import photos
from tests.support.s3 import S3Server

MAX_MEGABYTES = 400
MAX_CPU_SECONDS = 0.1  # for `prepare` and `submit` together
FOLLOW_SECONDS = 20  # how long all jobs are in progress together
STAGED_JOBS = 50  # These come afterwards, all prepared and then all submitted, to measure the two calls apart.
BUCKET = "loras"


class Meter:
    """The CPU time and the peak memory of a process and its descendants."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self.cpu_by_pid: dict[int, float] = {}
        self.peak_megabytes: list[int] = []  # of each process, at the moment when their sum was highest

    def sample(self) -> float:
        """Take a sample, and return the CPU seconds so far."""
        megabytes = []
        for process in [self._root, *self._root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                self.cpu_by_pid[process.pid] = sum(process.cpu_times()[:2])
                megabytes.append(round(process.memory_info().rss / 1e6))
        self.peak_megabytes = max(self.peak_megabytes, megabytes, key=sum)
        return sum(self.cpu_by_pid.values())


def add_finished_jobs(home: Path, count: int) -> None:
    run = JobRun(token="token", sent=0, id="id", ended=0)
    result = FakeStore(FakeClock()).save("id", STEPS, stop_reason="completed")
    for number in range(1, count + 1):
        name = f"earlier-{number}"
        record = JobRecord(
            name=name,
            model="zimage_turbo",
            where="endpoint",
            store=StoreAccess(url=f"s3://{BUCKET}"),
            out="output",
            digest=name,
            created=number,
            began=number,
            state="finished",
            runs=[run],
            result=result,
        )
        folder = home / "jobs" / f"{number}-{name}"
        folder.mkdir(parents=True)
        (folder / "job.json").write_bytes(record.dump())
        (folder / "request.json").write_bytes(JobRequests().dump())


def run(folder: Path, jobs: int, dataset: str, history: int) -> bool:
    home = folder / "home"
    add_finished_jobs(home, history)
    source = "https://127.0.0.1/{}.zip"  # Only a worker would fetch it.
    if dataset == "photos":
        source = str(folder / "photos" / "{}")
        for number in range(jobs + STAGED_JOBS):  # The shapes differ, as those of real customers' photos do.
            photos(Path(source.format(number)), count=4, size=(160 + number % 200, 256))
    with RunPod(folder) as cloud, S3Server() as s3, contextlib.ExitStack() as stack:
        cloud.has_workers = False
        cloud.rate_limits.rest_per_minute = 60
        s3.client.create_bucket(Bucket=BUCKET)
        endpoint = cloud.add_endpoint("app", env=s3.env, workers={"max": jobs})
        env = cloud.env | s3.env | {"HOME": str(folder), "LORAPOD_HOME": str(home), "HF_HUB_OFFLINE": "1"}
        env |= {"LORAPOD_STORE": f"s3://{BUCKET}", "PATH": os.environ["PATH"]}
        stack.callback(kill_all_with, "LORAPOD_HOME", str(home))
        marks = folder / "marks"
        marks.mkdir()
        script = Path(__file__).with_name("many_jobs_app.py")
        command = [sys.executable, "-P", str(script), str(jobs), str(STAGED_JOBS), source, str(marks)]
        app = subprocess.Popen(command, env=env, cwd=folder, stdin=subprocess.PIPE, bufsize=0)
        meter = Meter(app.pid)

        def cpu_at(mark: str) -> float:
            while not (marks / mark).exists():
                if app.poll() is not None:
                    raise SystemExit("The app has failed.")
                meter.sample()
                time.sleep(0.2)
            seconds = meter.sample()
            assert app.stdin is not None
            app.stdin.write(b"\n")
            return seconds

        cpu = {mark: cpu_at(mark) for mark in ("imported", "started")}
        with cloud.lock:
            taken = [endpoint.take(f"worker-{number}") for number in range(jobs)]
        for step in range(FOLLOW_SECONDS):
            with cloud.lock:
                for job in taken:
                    endpoint.done(job["id"], {"status": "IN_PROGRESS", "output": {"phase": "training", "step": step}})
            meter.sample()
            time.sleep(1)
        with cloud.lock:
            for job in taken:
                result = FakeStore(FakeClock()).save(job["id"], STEPS, stop_reason="completed")
                endpoint.done(job["id"], {"output": result})
        cpu["followed"] = cpu_at("followed")
        report = json.loads((marks / "followed").read_text())
        peak = meter.peak_megabytes
        cpu |= {mark: cpu_at(mark) for mark in ("prepared", "submitted")}
        app.communicate()
        polls = sum("/status/" in call for call in cloud.calls)
        rest_calls = sum(" /v2/" in call for call in cloud.calls)
        refused = cloud.rate_limits.refused
        accepted = len(endpoint.accepted) - STAGED_JOBS

    together = (cpu["started"] - cpu["imported"]) / jobs
    prepare = (cpu["prepared"] - cpu["followed"]) / STAGED_JOBS
    submit = (cpu["submitted"] - cpu["prepared"]) / STAGED_JOBS
    megabytes = sum(peak)
    print(f"{dataset}: {accepted} jobs queued, {report['finished']} followed to their end, {history} earlier ones")
    print(f"  CPU seconds a job: {together:.3f}. Apart: prepare {prepare:.3f}, submit {submit:.3f}")
    print(f"  CPU seconds a poll: {(cpu['followed'] - cpu['started']) / polls:.4f}")
    print(f"  Peak memory: {megabytes} MB {peak}. Helpers started by the app: {report['started']}")
    print(f"  Requests: {polls} polls, {rest_calls} to the REST API, {refused} refused with 429")
    print(f"  Longest delay of the event loop: {report['longest_delay']:.2f} s")
    is_complete = accepted == report["finished"] == jobs and not refused
    return is_complete and megabytes < MAX_MEGABYTES and together <= MAX_CPU_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--history", type=int, default=5000, help="The number of finished jobs in the app's home.")
    parser.add_argument("--dataset", nargs="+", choices=["photos", "link"], default=["photos", "link"])
    arguments = parser.parse_args()
    outcomes = []
    for dataset in arguments.dataset:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(run(Path(folder), arguments.jobs, dataset, arguments.history))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
