"""An endpoint's queue, and as many workers as its settings allow."""

import itertools
import time
import uuid

from tests.support.cloud.bodies import RefusalError, Run

_OPEN = ("IN_QUEUE", "IN_PROGRESS")


class Endpoint:
    def __init__(self, cloud, endpoint_id, settings):
        self._cloud, self.id, self.settings = cloud, endpoint_id, settings
        self.jobs, self.accepted = {}, []  # the second has every body, also of jobs that are forgotten
        self.workers, self._stops = {}, {}  # by the worker's id: its machine, and the jobs that it must stop
        self._worker_numbers = itertools.count(1)

    def run(self, body):
        policy, job_id = Run.model_validate(body).policy, str(uuid.uuid4())
        if not self._cloud.has_balance:
            raise RefusalError(402, "insufficient balance")
        self.accepted.append(body)
        limits = {"timeout": policy.execution_timeout / 1000, "expires": time.time() + policy.ttl / 1000}
        self.jobs[job_id] = {"id": job_id, "status": "IN_QUEUE", "body": body, "tries": 0} | limits
        return self.status(job_id)

    def status(self, job_id):
        if job_id not in self.jobs:
            raise RefusalError(404, "job not found")
        return {key: value for key, value in self.jobs[job_id].items() if key in ("id", "status", "output", "error")}

    def cancel(self, job_id):
        if self.status(job_id)["status"] in _OPEN:
            self._end(self.jobs[job_id], status="CANCELLED")
        return self.status(job_id)

    def health(self):
        busy = len(self._with("IN_PROGRESS"))
        workers = {"idle": max(0, len(self.workers) - busy), "running": busy}
        return {"jobs": {"inQueue": len(self._with("IN_QUEUE")), "inProgress": busy}, "workers": workers}

    def take(self, worker_id="worker-1"):
        if self._jobs_of(worker_id) or not (job := next(iter(self._with("IN_QUEUE")), None)):
            return None
        job.update(status="IN_PROGRESS", worker=worker_id, started=time.time(), tries=job["tries"] + 1)
        return {"id": job["id"], **job["body"]}

    def stops(self, worker_id):
        stops = self._stops.pop(worker_id, None)
        return {"jobsToStop": stops} if stops else None

    def done(self, job_id, body):
        if (job := self.jobs.get(job_id, {})).get("status") == "IN_PROGRESS":
            status = body.get("status") or ("FAILED" if body.get("error") else "COMPLETED")
            job.update(body, status=status)
        return {}

    def forget(self):
        """Drop the jobs that have ended, as RunPod does after half an hour."""
        with self._cloud.lock:
            self.jobs = {key: job for key, job in self.jobs.items() if job["status"] in _OPEN}

    def tick(self):
        for worker_id in [key for key, machine in self.workers.items() if not machine.is_alive()]:
            self.workers.pop(worker_id).kill()
            for job in self._jobs_of(worker_id):
                lost = {"status": "FAILED", "error": "job timed out after 1 retries"}
                job.update({"status": "IN_QUEUE"} if job["tries"] == 1 else lost, output=None)
        for job in self._with("IN_PROGRESS"):
            if time.time() > job["started"] + job["timeout"]:
                self._end(job, status="FAILED", error="executionTimeout exceeded")
        for job in [job for job in self.jobs.values() if time.time() > job["expires"]]:
            self._end(self.jobs.pop(job["id"]))
        image = self.settings["image"]
        may_start = image in self._cloud.pythons and self._cloud.has_workers
        needed = min(self.settings["workers"]["max"], len(self._with("IN_QUEUE") + self._with("IN_PROGRESS")))
        if self._with("IN_QUEUE") and len(self.workers) < needed and may_start:
            worker_id = f"worker-{next(self._worker_numbers)}"
            env = self.settings["env"] | self._wiring(worker_id)
            self.workers[worker_id] = self._cloud.boot(image, self.settings["args"], env)

    def _end(self, job, **outcome):
        if job["status"] == "IN_PROGRESS":
            self._stops.setdefault(job.get("worker"), []).append(job["id"])
        job.update(outcome, output=None)

    def _with(self, status):
        return [job for job in self.jobs.values() if job["status"] == status]

    def _jobs_of(self, worker_id):
        return [job for job in self._with("IN_PROGRESS") if job.get("worker") == worker_id]

    def _wiring(self, worker_id):
        base = f"{self._cloud.url}/workers/{self.id}"
        return {
            "RUNPOD_WEBHOOK_GET_JOB": f"{base}/job-take/$ID?gpu=x",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{base}/job-done/$RUNPOD_POD_ID/$ID?gpu=x",
            "RUNPOD_WEBHOOK_PING": f"{base}/ping/$RUNPOD_POD_ID",
            "RUNPOD_POD_ID": worker_id,
            "RUNPOD_ENDPOINT_ID": self.id,
            "RUNPOD_AI_API_KEY": "the-queue-key",
        }
