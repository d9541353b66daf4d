"""An in-memory RunPod, store and clock, for tests of the client's decisions. They use no process, socket or sleep."""

import asyncio
import bisect
import hashlib

import numpy as np
import safetensors.numpy

from lorapod.client import JobError
from lorapod.client.job_store import JobStore
from lorapod.core.clock import Clock
from lorapod.formats.records import StoredAttempt, StoredLora, StoredResult, StoredSave
from lorapod.run_state import trained_job
from lorapod.run_state.erasure import Erased
from lorapod.runpod_api.http import RefusedError, UnreachableError
from lorapod.runpod_api.rest import Endpoint, GpuType, Pod
from lorapod.stores.base import StoreLocation
from tests.support.cloud import LOSE_REPLY, LOSE_REQUEST

H100 = "NVIDIA H100 80GB HBM3"
A100 = "NVIDIA A100 80GB PCIe"
STEPS = 6


def no_answer():
    return UnreachableError("do it", "no answer", may_have_acted=True)


class FakeClock(Clock):
    """A clock that moves only when someone sleeps. Scheduled actions run during that sleep."""

    def __init__(self):
        self.seconds = 1_800_000_000.0
        self._give_up = self.seconds + 7 * 24 * 3600
        self._schedule = []  # (time, action), earliest first

    def call_later(self, seconds, action):
        """Schedule an action. If it raises, so does the sleep, which is how a test presses Ctrl-C."""
        bisect.insort(self._schedule, (self.seconds + seconds, action), key=lambda entry: entry[0])

    def now(self):
        return self.seconds

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        end = self.seconds + seconds
        while self._schedule and self._schedule[0][0] <= end:
            self.seconds, action = self._schedule.pop(0)
            action()
        self.seconds = end
        assert self.seconds < self._give_up, "The client would wait for ever."


class FakeStore:
    """A stand-in for `JobStore`. While `is_down`, it can be neither read nor written."""

    location = StoreLocation(kind="s3", root="loras")

    def __init__(self, clock):
        self.files = {}
        self.is_down = False
        self.final_result = None
        self.worker_clock_error = 0
        self.seconds_to_fail = 0  # how long a call hangs while the store is down
        self._clock = clock
        self._attempts = {}

    def save(self, job_id, step, *, stop_reason=None, data="mine", **attempt_fields):
        """Store a LoRA as a worker does, and return its result. A stop reason ends its attempt.

        Jobs with different `data` have different fingerprints.
        """
        content = safetensors.numpy.save({"x.lora_B.weight": np.array([step, *data.encode()], dtype=np.float32)})
        lora = StoredLora(file=f"n_{step}.safetensors", sha256=hashlib.sha256(content).hexdigest(), bytes=len(content))
        self.files[lora.file] = content
        save = StoredSave(step=step, final=step == STEPS, loras=[lora])
        self.record_attempt(job_id, data=data, save=save, ended=stop_reason, **attempt_fields)
        result = {
            "status": "success",
            "finished": stop_reason == "completed",
            "stop_reason": stop_reason,
            "steps_done": step,
            "steps_total": STEPS,
            "loras": [lora.model_dump(exclude_none=True)],
        }
        if stop_reason:
            self.final_result = StoredResult(**result, fingerprint={"pixels": data}, sources={})
        return result

    def record_attempt(self, job_id, *, data="mine", **fields):
        """Write the record of an attempt, which has claimed the name unless `claim` is 0."""
        usual = {"claim": len(self._attempts) + 1, "updated": self._clock.now() + self.worker_clock_error}
        usual["fingerprint"] = {"pixels": data}
        self._attempts[job_id] = StoredAttempt(id=f"attempt-of-{job_id}", job_id=job_id, **usual | fields)

    def require_visible(self, seconds=None):
        if self.is_down:
            self._clock.sleep(min(self.seconds_to_fail, seconds or self.seconds_to_fail))
            raise JobError("store", "The store is down.")

    def require_private(self, *, allow_public):
        self.require_visible()

    def check_access(self):
        self.require_visible()
        return []

    def keys(self, folder, *, deep=False):
        self.require_visible()
        return [key for key in self.files if key.startswith(folder.removesuffix("*"))]

    def is_empty(self):
        return not (self.keys("") or self._attempts or self.final_result)

    def read(self, *keys):
        self.require_visible()
        return {key: self.files[key] for key in keys if key in self.files}

    def get(self, files):
        contents = self.read(*files)
        for key, content in contents.items():
            files[key].parent.mkdir(parents=True, exist_ok=True)
            files[key].write_bytes(content)
        return list(contents)

    holds = JobStore.holds

    def put(self, files, outdated=(), *, seconds=None):
        self.require_visible(seconds)
        self.files = {key: content for key, content in (self.files | files).items() if key not in outdated}

    def erase(self, keys):
        self.put({}, keys)
        return Erased(len(keys))

    def erase_job(self, name, dead_job_ids):
        self._attempts = {}
        self.final_result = None
        return self.erase(list(self.files))

    def is_unseen_hub_repo(self):
        return False

    def links(self, keys):
        return {}

    def attempts(self):
        self.require_visible()
        return list(self._attempts.values())

    def result(self):
        self.require_visible()
        return self.final_result

    def find_saves(self, own_records, **options):
        return asyncio.run(trained_job.find_saves(_Awaited(self), own_records, **options))

    def close(self):
        pass


class _Awaited:
    """A `FakeStore` with the methods of a `StoreClient`."""

    def __init__(self, store):
        self._store = store

    async def keys(self, folder, *, deep=False):
        return self._store.keys(folder, deep=deep)

    async def read(self, keys):
        return self._store.read(*keys)


class FakeRest:
    """A stand-in for `Rest`."""

    def __init__(self):
        self.prices = {H100: 4.39, A100: 1.64}
        self.markup = 1  # A pod costs this many times its listed price.
        self.sold_out = set()
        self.create_faults = []
        self.hidden = set()  # the ids of pods that exist but are not shown
        self.may_delete = True
        self.bodies = []  # of every pod that was created
        self.pods_left = {}
        self.logs = {}

    def gpu_types(self, stock=None):
        return [
            GpuType(id=gpu_id, name=gpu_id, pool=gpu_id, memory=80, price={"secure": price, "serverless": price})
            for gpu_id, price in self.prices.items()
        ]

    def data_center_of(self, volume):
        return "EU-RO-1"

    def endpoint(self, endpoint_id):
        return Endpoint(id=endpoint_id, gpu={"pools": [H100]}, env={"HF_TOKEN": "token"})

    def create_pod(self, body):
        fault = self.create_faults.pop(0) if self.create_faults else None
        if fault == LOSE_REQUEST:
            raise no_answer()
        gpu = body["gpu"]
        if gpu["id"] in self.sold_out:
            raise RefusedError("start a pod", 400, "There are no instances currently available")
        self.bodies.append(body)
        cost = self.prices[gpu["id"]] * gpu["count"] * self.markup
        pod = Pod(id=f"pod{len(self.bodies)}", name=body["name"], status="RUNNING", cost=cost, gpu=gpu, env=body["env"])
        self.pods_left[pod.id] = pod
        if fault == LOSE_REPLY:
            raise no_answer()
        return pod

    def pod(self, pod_id):
        return next((pod for pod in self.pods() if pod.id == pod_id), None)

    def pods(self):
        return [pod for pod in self.pods_left.values() if pod.id not in self.hidden]

    def delete_pod(self, pod_id):
        if not self.may_delete:
            raise no_answer()
        self.pods_left.pop(pod_id, None)

    def stop_pod(self, pod_id):
        self.pods_left[pod_id].status = "EXITED"

    def start_pod(self, pod_id):
        if self.pods_left[pod_id].gpu.id in self.sold_out:
            raise RefusedError("start the pod", 400, "There are not enough free GPUs on the host machine")
        self.pods_left[pod_id].status = "RUNNING"

    def pod_log(self, pod_id, since, seconds):
        return [(timestamp, line) for timestamp, line in self.logs.get(pod_id, []) if timestamp >= (since or "")]


class FakeQueue:
    """A stand-in for `Queue`. A job stays queued until a test changes its entry in `jobs`."""

    def __init__(self):
        self.accepted = []
        self.jobs = {}
        self.run_faults = []
        self.workers = {}  # the number in each state

    def run(self, body):
        fault = self.run_faults.pop(0) if self.run_faults else None
        if fault == LOSE_REQUEST:
            raise no_answer()
        self.accepted.append(body)
        job_id = f"job{len(self.accepted)}"
        self.jobs[job_id] = {"status": "IN_QUEUE"}
        if fault == LOSE_REPLY:
            raise no_answer()
        return job_id

    def status(self, job_id):
        return self.jobs.get(job_id)

    def cancel(self, job_id):
        self.jobs[job_id] = {"status": "CANCELLED"}

    def health(self):
        states = [job["status"] for job in self.jobs.values()]
        jobs = {"inQueue": states.count("IN_QUEUE"), "inProgress": states.count("IN_PROGRESS")}
        return {"jobs": jobs, "workers": self.workers}
