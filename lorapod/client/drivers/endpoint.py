"""The driver for runs on a serverless endpoint."""

import contextlib
import math
from typing import Any

from lorapod.client.drivers.base import Driver, Ended, Running
from lorapod.client.job_records import JobRun
from lorapod.client.submissions import read_inline_dataset
from lorapod.core.errors import JobError
from lorapod.core.redact import MASK
from lorapod.core.results import Result, error_result
from lorapod.core.units import format_duration
from lorapod.formats.records import StoredAttempt
from lorapod.formats.request_digest import PROGRESS_KEY, request_digest
from lorapod.process.supervisor import GRACE_SECONDS
from lorapod.runpod_api.http import RefusedError, UnreachableError
from lorapod.runpod_api.queue import LONGEST_SECONDS, Queue

TIMEOUT_MARGIN_SECONDS = 60  # RunPod's own timeout comes this long after the job's max_seconds.
_MAX_QUEUE_SECONDS = 24 * 3600  # A job may wait this long for a worker.
MAX_RUN_SECONDS = LONGEST_SECONDS - _MAX_QUEUE_SECONDS - TIMEOUT_MARGIN_SECONDS
_LAST_SAVE_SECONDS = 2 * GRACE_SECONDS  # A cancelled worker may take this long to save.
_CANCEL_BEFORE_CAP_SECONDS = _LAST_SAVE_SECONDS  # That save is billed too.
_MIN_USEFUL_SECONDS = 120  # A run with money for less would never get to train.
# How long workers may stay in these states before the job fails. Downloading an image and a model takes a while.
_STUCK_SECONDS = {"unhealthy": 10 * 60, "initializing": 30 * 60}
_IN_PROGRESS = ("IN_PROGRESS", "RUNNING")
_CANNOT_CANCEL = {
    "train": (
        "The job cannot be cancelled yet, because RunPod's reply with the job's id was lost. This computer cancels it "
        "when a worker takes it. To do so sooner, cancel it under the endpoint's requests in RunPod's console."
    ),
    "generate": (
        "The request cannot be cancelled from here, because RunPod's reply with its id was lost. Its cap still holds. "
        "To end it sooner, cancel it under the endpoint's requests in RunPod's console."
    ),
}
_MAY_BE_RUNNING = (
    "RunPod's reply to this job was lost, and no worker has reported on it. A worker is busy, and may be stuck on this "
    "job, so it was not sent again. Check the endpoint's requests in RunPod's console, and then"
)


def policy_for(max_seconds: float) -> dict[str, int]:
    """Return RunPod's execution policy, in milliseconds, for a job that stops by itself after `max_seconds`."""
    timeout = max_seconds + TIMEOUT_MARGIN_SECONDS
    return {"executionTimeout": round(1000 * timeout), "ttl": round(1000 * (timeout + _MAX_QUEUE_SECONDS))}


class EndpointDriver(Driver):
    """A driver whose runs are jobs in an endpoint's queue."""

    resumes_after_deadline = True
    waits_for_last_save = True  # whether a run that RunPod has ended stays open while its worker may be saving

    def start(self, run: JobRun) -> None:
        request = self.job_folder.read_requests().sent
        params = request["params"]
        if self.record.has_inline_dataset and "dataset_files" not in params:
            params["dataset_files"] = read_inline_dataset(self.store(), self.record)
        run.usd_per_hour = self._price()
        if len(self.record.runs) > 1:  # The offer has bounded the first run.
            seconds_to_cap = self.record.seconds_to_cap(run.usd_per_hour, self.clock.now())
            if seconds_to_cap < params["max_seconds"] + TIMEOUT_MARGIN_SECONDS:
                params["max_seconds"] = math.floor(seconds_to_cap) - TIMEOUT_MARGIN_SECONDS
        run.timeout = params["max_seconds"] + TIMEOUT_MARGIN_SECONDS
        run.request_digest = request_digest(request)
        body: dict[str, Any] = {"input": request, "policy": policy_for(params["max_seconds"])}
        if self.record.store.sends_keys:
            body["s3Config"] = self.record.store.s3_config()
        webhook = self.record.webhook
        if webhook:
            body["webhook"] = webhook

        self.job_folder.write(self.record)
        self.services.start_guard(self.job_folder.path)
        try:
            run.id = self._queue.run(body)
        except UnreachableError as error:
            if not error.may_have_acted:
                raise
        except RefusedError as error:
            if webhook and ("webhook" in error.detail.lower() or "://" in error.detail):
                detail = f"it does not accept the webhook {MASK}"  # RunPod's own words may quote a part of it.
                raise RefusedError("queue the job", error.status, detail) from None
            raise

    def enforce_limits(self, run: JobRun) -> bool:
        return run.id is not None and self._look_and_enforce(run, run.id).get("status") in _IN_PROGRESS

    def poll(self, run: JobRun) -> Running | Ended:
        if run.id is None:
            queue_counts = (self._queue.health() or {}).get("jobs", {})
            run.id = self._job_id_from_store(run)
            result = self.stored_result([])  # A worker that generates stores no id, but its result can be found.
            if result:
                self._settle_bill(run, {}, result, [])
                return Ended(result)
            if run.id is None:
                return self._poll_without_id(run, queue_counts)
            run.in_doubt_since = None

        reply = self._look_and_enforce(run, run.id)
        state = reply.get("status")
        output = reply["output"] if isinstance(reply.get("output"), dict) else {}
        if state == "IN_QUEUE":
            return self._poll_in_queue(run, run.id)
        if state in _IN_PROGRESS:
            return self._poll_in_progress(run, output if "phase" in output else None)
        if state == "COMPLETED" and output.get("status") == "success":
            self._settle_bill(run, reply, output, [])
            return Ended(output)
        if state == "FAILED" and "code" in output:
            self._settle_bill(run, reply, output, [])
            return Ended(output | {"error": str(reply.get("error"))})
        return self._poll_store(run, reply)

    def limit_reached(self) -> str | None:
        seconds_to_cap = self.record.seconds_to_cap(self._price(), self.clock.now())
        if self.record.runs and seconds_to_cap < _MIN_USEFUL_SECONDS + TIMEOUT_MARGIN_SECONDS:
            return "cost_cap"
        return None

    def stop(self, run: JobRun, *, force: bool) -> bool:
        if run.id:
            self._queue.cancel(run.id)
        return run.id is not None

    @property
    def _queue(self) -> Queue:
        return self.services.queue(self.record.endpoint or "")

    def _price(self) -> float:
        """Return the highest hourly price that a worker may have, or 0 if it is unknown."""
        return float(self.job_folder.read_requests().sent["params"].get("usd_per_hour") or 0)

    def _look_and_enforce(self, run: JobRun, job_id: str) -> dict[str, Any]:
        """Return RunPod's status of the job. Count its billed time, and cancel it once that has reached the cap."""
        reply = self._queue.status(job_id) or {}
        if run.is_adopted and self.record.action == "train":
            self._require_own(reply)
        now = self.clock.now()
        if reply.get("status") == "IN_QUEUE" and run.ready:  # RunPod has lost the worker, and queued the job again.
            run.billed_seconds += min(now - run.ready, run.timeout or math.inf)
            run.ready = None
        if reply.get("status") not in _IN_PROGRESS:
            return reply

        run.ready = run.ready or self._started_at(run, reply, now)
        if self._is_at_cap(run):
            self._queue.cancel(job_id)
            run.removed = now
            self.job_folder.note_end_of_bill(run.token, now)
            return self._queue.status(job_id) or {}
        return reply

    def _require_own(self, reply: dict[str, Any]) -> None:
        """Raise if an id from the store is that of another job's run."""
        output = reply.get("output")
        if isinstance(output, dict) and output.get("job_name") not in (None, self.record.name):
            raise JobError("conflict", f"The store names another job's run as {self.record.name}'s. Delete the job.")

    def _started_at(self, run: JobRun, reply: dict[str, Any], now: float) -> float:
        """Estimate when a worker took the job. If no one was watching then, RunPod's timeout still bounds the run."""
        if reply.get("delayTime") is not None and not run.billed_seconds:
            return min(now, run.sent + reply["delayTime"] / 1000)
        return max(run.sent, self.record.looked, now - self.services.settle_seconds)

    def _is_at_cap(self, run: JobRun) -> bool:
        """Tell whether the job is as close to its cap as a worker that obeys its time limit never gets."""
        margin = min(_CANCEL_BEFORE_CAP_SECONDS, (run.timeout or 0) / 10)
        return self.record.seconds_to_cap(run.usd_per_hour, self.clock.now()) <= margin

    def _settle_bill(
        self, run: JobRun, reply: dict[str, Any], result: Result | None, attempts: list[StoredAttempt]
    ) -> None:
        """Replace the running estimate of an ended run's cost with the best figures that there are."""
        cost = (result or {}).get("cost") or {}
        seconds = cost.get("seconds") or (reply.get("executionTime") or 0) / 1000
        since = run.ready
        if (attempts or run.removed) and not (since or run.billed_seconds):  # No one has seen it run.
            since = run.sent
        if since and run.is_adopted and not run.billed_seconds:  # It may have run long before this client saw it.
            since = run.sent
        if since and not seconds:
            seconds = min((run.removed or self.clock.now()) - since, run.timeout or math.inf)
        if run.ready:
            seconds += run.billed_seconds
        recorded_seconds = sum(attempt.charged_seconds for attempt in attempts)
        if "executionTimeout" in str(reply.get("error")):  # It used all its time, whenever it was first seen.
            seconds = max(seconds, run.timeout or 0)
        run.billed_seconds = max(run.billed_seconds, seconds, recorded_seconds)
        run.ready = None
        run.usd_per_hour = cost.get("usd_per_hour") or run.usd_per_hour

    def _job_id_from_store(self, run: JobRun) -> str | None:
        """Recover an id whose reply was lost. A worker writes it to the store, with a digest of its request."""
        for attempt in reversed(self.attempts_of(run, None)):
            is_same_request = run.request_digest and attempt.progress.get(PROGRESS_KEY) == run.request_digest
            if is_same_request and attempt.job_id not in self.record.worker_job_ids:
                return attempt.job_id
        return None

    def _poll_without_id(self, run: JobRun, queue_counts: dict[str, int]) -> Running | Ended:
        """Decide whether RunPod has a job that it cannot be asked about. A queue that stays empty does not hold it."""
        now = self.clock.now()
        if queue_counts.get("inQueue"):
            run.in_doubt_since = None
        elif not run.in_doubt_since:
            run.in_doubt_since = now

        # A busy worker may have this job, and may not have written to the store yet.
        if queue_counts.get("inProgress"):
            run.heard = now
            max_doubt_seconds = 5 * self.services.settle_seconds
        else:
            max_doubt_seconds = self.services.settle_seconds / 2
        if run.in_doubt_since and now - run.in_doubt_since > max_doubt_seconds:
            if queue_counts.get("inProgress") and not self.record.stop_asked:  # A second run could double the bill.
                return Ended(error_result(JobError("runpod", f"{_MAY_BE_RUNNING} {self.record.retry_advice}.")))
            if run.heard and not self.record.stop_asked:  # The worker that was busy may have had this job.
                run.billed_seconds = min(now - run.sent, run.timeout or math.inf)
            return Ended(cause="RunPod did not reply, and has not queued the job.")

        if not self.record.stop_asked:
            return Running("queued", "RunPod's reply was lost. Checking whether the job was queued.")
        if now - run.sent > _MAX_QUEUE_SECONDS + (run.timeout or 0):  # Its `ttl` has passed, so RunPod has dropped it.
            return Ended(stop_reason="terminated")
        return Running("stopping", _CANNOT_CANCEL[self.record.action])

    def _poll_in_progress(self, run: JobRun, progress: dict[str, Any] | None) -> Running | Ended:
        """Check the store if progress has stalled. A job can stay IN_PROGRESS after its worker posted the result."""
        now = self.clock.now()
        run.stuck_since = None
        if (progress and progress != self.record.progress) or not run.heard:
            run.heard = now
            run.in_doubt_since = None
        elif now - run.heard > self.services.settle_seconds:
            attempts = self.attempts_of(run, run.id)
            run.heard = now
            result = self.stored_result(attempts)
            if result:
                run.in_doubt_since = run.in_doubt_since or now
                if now - run.in_doubt_since > _LAST_SAVE_SECONDS:  # The worker has had the time to post it.
                    self.stop(run, force=True)  # RunPod may have given the job to a second worker, which hangs.
                    self._settle_bill(run, {}, result, attempts)
                    return Ended(result)
        self.record_progress(progress)
        return Running("running")

    def _poll_store(self, run: JobRun, reply: dict[str, Any]) -> Running | Ended:
        """Read the outcome of a run that RunPod has no result for. If its worker may still be saving, wait for that."""
        state = reply.get("status")
        cause = "RunPod no longer has a record of the job."
        if state:
            cause = f"RunPod reports {state} ({str(reply.get('error') or 'no reason given')[:300]})."
        try:
            attempts = self.attempts_of(run, run.id)
            result = self.stored_result(attempts)
        except JobError:
            if state != "CANCELLED":
                raise
            attempts = []
            result = None

        now = self.clock.now()
        run.in_doubt_since = run.in_doubt_since or now
        max_wait_seconds = _LAST_SAVE_SECONDS
        if state != "CANCELLED":
            max_wait_seconds = min(_LAST_SAVE_SECONDS, self.services.settle_seconds)
        is_saving = bool(attempts) and not attempts[-1].ended
        if self.record.action == "generate":
            is_saving = bool(run.heard) and result is None
        if not self.waits_for_last_save or (run.is_adopted and not state):
            is_saving = False
        if is_saving and now - run.in_doubt_since < max_wait_seconds:
            return Running("stopping", "Waiting for the worker's last save.")
        if attempts:
            self.record_progress(attempts[-1].progress)

        self._settle_bill(run, reply, result, attempts)
        if state != "CANCELLED":
            return Ended(result, cause=cause)
        return Ended(result, "cost_cap" if run.removed else "terminated", cause)

    def _poll_in_queue(self, run: JobRun, job_id: str) -> Running | Ended:
        """Say why the job waits. Cancel it if the endpoint's workers never get to take jobs."""
        now = self.clock.now()
        waiting = Running("queued", "Waiting for a worker.")
        if now - run.sent <= self.services.settle_seconds:
            return waiting
        workers = None
        with contextlib.suppress(JobError):
            health = self.services.recent.get(("health", self.record.endpoint), self._queue.health, seconds=1)
            workers = (health or {}).get("workers", {})
        if workers is None:
            return waiting

        stuck_state = next((state for state in _STUCK_SECONDS if workers.get(state)), None)
        if workers.get("running") or workers.get("idle"):
            run.stuck_since = None
            return waiting
        if stuck_state is None:
            run.stuck_since = None
            return Running(
                "queued",
                "RunPod has no worker for the job yet. Waiting costs nothing. Adding GPU pools to the endpoint may "
                "help.",
            )
        run.stuck_since = run.stuck_since or now
        if now - run.stuck_since < _STUCK_SECONDS[stuck_state]:
            return Running("queued", f"The endpoint's worker is {stuck_state}.")

        self._queue.cancel(job_id)
        message = (
            f"No worker of endpoint {self.record.endpoint} has started in {format_duration(now - run.stuck_since)}, so "
            f"the job was cancelled. RunPod reports them as {stuck_state}, which usually means that it cannot pull "
            "the image. If you have your own image, check its name with `lorapod deploy --endpoint`, and pass "
            "--registry if it is private. The workers' logs are in RunPod's console."
        )
        return Ended(error_result(JobError("runpod", message)))
