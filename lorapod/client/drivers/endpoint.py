"""On a serverless endpoint."""

import time
from typing import Any

from lorapod.client.drivers.base import Driver, Ended, Running
from lorapod.client.job_records import JobRun
from lorapod.core.errors import JobError
from lorapod.process.supervisor import GRACE_SECONDS
from lorapod.runpod_api.http import UnreachableError
from lorapod.runpod_api.queue import LONGEST_SECONDS, Queue

_MARGIN_SECONDS = 60  # between max_seconds and RunPod's own timeout
_QUEUE_SECONDS = 24 * 3600  # that a job may wait for a worker
MOST_SECONDS = LONGEST_SECONDS - _QUEUE_SECONDS - _MARGIN_SECONDS
_NO_ID = (
    "RunPod's answer with the job's id was lost, so it cannot be cancelled until a worker takes it: wait, or "
    "cancel it under the endpoint's requests in RunPod's console."
)
_SAVE_SECONDS = 2 * GRACE_SECONDS  # that a cancelled worker may take


def policy_for(max_seconds: float) -> dict[str, int]:
    timeout = max_seconds + _MARGIN_SECONDS
    return {"executionTimeout": round(1000 * timeout), "ttl": round(1000 * (timeout + _QUEUE_SECONDS))}


class EndpointDriver(Driver):
    resends_at_deadline = True

    def start(self, run: JobRun) -> None:
        request, access = self.entry.requests().sent, self.record.store
        body: dict[str, Any] = {"input": request, "policy": policy_for(request["params"]["max_seconds"])}
        body |= {"s3Config": access.s3_config()} if access.sends_keys else {}
        try:
            run.id = self._queue.run(body)
        except UnreachableError as error:
            if not error.may_have_acted:
                raise

    def look(self, run: JobRun) -> Running | Ended:
        if run.id is None and (unknown := self._find(run)):
            return unknown
        assert run.id is not None
        reply = self._queue.status(run.id) or {}
        state, output = reply.get("status"), reply["output"] if isinstance(reply.get("output"), dict) else {}
        if state == "IN_QUEUE":
            return Running("queued", self._why_queued(run))
        if state in ("IN_PROGRESS", "RUNNING"):
            return self._running(run, output if "phase" in output else None)
        if state == "COMPLETED" and output.get("status") == "success":
            return Ended(output)
        if state == "FAILED" and "code" in output:
            return Ended(output | {"error": str(reply.get("error"))})
        told = f"RunPod reports {state} ({str(reply.get('error') or 'no cause')[:300]})."
        return self._from_store(
            run, told if state else "RunPod has forgotten the job.", is_cancelled=state == "CANCELLED"
        )

    def stop(self, run: JobRun, *, force: bool) -> bool:
        if run.id:
            self._queue.cancel(run.id)
        return run.id is not None or force

    @property
    def _queue(self) -> Queue:
        return self.services.queue(self.record.endpoint or "")

    def _find(self, run: JobRun) -> Running | Ended | None:
        """RunPod cannot be asked for a job without its id. A worker that takes it writes the id to the store, and
        a queue that stays empty does not hold it."""
        jobs = (self._queue.health() or {}).get("jobs", {})
        if found := [each.job_id for each in self.own_attempts(run, None) if each.job_id]:
            run.id, run.in_doubt_since = found[-1], None
            return None
        run.in_doubt_since = None if jobs.get("inQueue") else run.in_doubt_since or time.time()
        patience = self.services.settle_seconds * (5 if jobs.get("inProgress") else 0.5)
        if run.in_doubt_since and time.time() - run.in_doubt_since > patience:
            return Ended(cause="RunPod did not answer, and has not taken the job.")
        if self.record.stop_asked:
            return Ended(stop_reason="terminated", cause=_NO_ID) if run.told_to_stop else Running("stopping", _NO_ID)
        return Running("queued", "RunPod's answer was lost: finding out whether it has the job.")

    def _running(self, run: JobRun, progress: dict[str, Any] | None) -> Running | Ended:
        """A job can stay IN_PROGRESS although its worker has posted the result."""
        if progress != self.record.progress or not run.heard:
            run.heard = time.time()
        elif time.time() - run.heard > self.services.settle_seconds:
            run.heard, attempts = time.time(), self.own_attempts(run, run.id)
            if (result := self.stored_result(attempts)) and time.time() - attempts[-1].updated > _SAVE_SECONDS:
                return Ended(result)
        return Running("running", progress=progress)

    def _from_store(self, run: JobRun, cause: str, *, is_cancelled: bool) -> Running | Ended:
        """The worker may still be saving."""
        attempts, run.in_doubt_since = self.own_attempts(run, run.id), run.in_doubt_since or time.time()
        patience = _SAVE_SECONDS if is_cancelled else min(_SAVE_SECONDS, self.services.settle_seconds)
        if attempts and attempts[-1].is_live and time.time() - run.in_doubt_since < patience:
            return Running("stopping", "Waiting for the worker's last save.")
        self.record.progress = (attempts[-1].progress if attempts else {}) or self.record.progress
        return Ended(self.stored_result(attempts), "terminated" if is_cancelled else None, cause)

    def _why_queued(self, run: JobRun) -> str:
        if time.time() - run.sent > self.services.settle_seconds:
            try:
                workers = (self._queue.health() or {}).get("workers", {})
            except JobError:
                workers = {}
            if not (workers.get("running") or workers.get("initializing") or workers.get("idle")):
                return "RunPod has no worker for it yet, which costs nothing. More GPU pools on the endpoint may help."
        return "Waiting for a worker."
