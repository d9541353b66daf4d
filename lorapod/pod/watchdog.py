"""The watchdog that runs a pod's one job, and ends it on request, at a limit, or when it is idle.

The job runs in a process of its own, so the watchdog still works if the job hangs. All of its times are durations,
since the pod's clock may differ from the client's.
"""

import asyncio
import contextlib
import logging
import math
import os
import shutil
import signal
import sys
from typing import Any, Literal

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.clock import Clock
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.results import Result, error_result, sanitise_result, without_urls
from lorapod.core.settings import Settings
from lorapod.formats import records
from lorapod.formats.pod_order import (
    JOB_ENDS_BEFORE_CAP_SECONDS,
    POD_ENDS_BEFORE_CAP_SECONDS,
    PodOrder,
    PodOutcome,
    PodRequest,
    progress_line,
)
from lorapod.pod.age import ask_runpod_for_age
from lorapod.pod.decisions import with_remaining_limits
from lorapod.pod.idleness import IdleTimer
from lorapod.pod.unstored import output_path, saves_on_disk, upload_newer_saves, upload_skipped_saves
from lorapod.process.detached import DetachedJob
from lorapod.process.stalls import LONG_PATIENCE
from lorapod.process.supervisor import GRACE_SECONDS, supervise
from lorapod.stores.client import StoreClient
from lorapod.weights.cache_dirs import download_roots
from lorapod.worker.context import Context
from lorapod.worker.train.notifications import Notifications

log = logging.getLogger(__name__)

# A pod that can leave nothing but its log waits this long before it goes, so that a client can read the log.
LOG_READING_SECONDS = 10.0
KILL_AFTER_SECONDS = GRACE_SECONDS + 20  # counted from the SIGTERM
_STOP_POLL_SECONDS = {"folder": 1.0, "s3": 2.0, "hf": 10.0}  # by the kind of store
_HEARTBEAT_SECONDS = 20.0
_LAST_UPLOAD_SECONDS = 120.0  # for each upload that follows the job
_RECOVERY_UPLOAD_SECONDS = 300.0  # on a pod that was started again for that
_LAST_WRITE_SECONDS = 5.0  # the least that the outcome gets
_LAST_RETRY_SECONDS = 20.0  # the job has waited for the store already

PodStopReason = Literal["terminated", "deadline", "cost_cap", "idle"]


class PodWatchdog:
    def __init__(self, order: PodOrder, settings: Settings, store: StoreClient, job: DetachedJob, clock: Clock) -> None:
        self._order = order
        self._settings = settings
        self._store = store
        self._job = job
        self._clock = clock
        work_folders = [settings.state_dir / "scratch", output_path(order, settings) / order.name]
        work_folders += download_roots(settings)
        self._idle_timer = IdleTimer(work_folders, order.idle_seconds, LONG_PATIENCE * settings.stall_seconds, clock)
        self._stop = asyncio.Event()
        self._stop_reason: PodStopReason | None = None
        self._created = clock.monotonic()  # until RunPod has told the pod's age
        self._has_run_job = False

    async def run(self) -> bool:
        """Run the job and report how it ended. Return whether the pod's disk must be kept."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, self._request_stop, "terminated")
        self._created -= await asyncio.to_thread(ask_runpod_for_age)
        monitors = [asyncio.create_task(self._monitor_job()), asyncio.create_task(self._monitor_stop_file())]
        result = None
        needs_notification = False  # a job that runs to its end sends its own
        try:
            request = await run_until_stopped(self._stop.is_set, self._read_request())
            if request is None:
                return False
            await self._run_start_command()
            result = await self._run_within_limits(request)
        except StoppedError:
            pass  # the outcome has the reason for the stop, and no result
        except JobError as error:
            log.error("%s", error)
            result = sanitise_result(error_result(error), Redactor())
            needs_notification = True
        finally:
            for monitor in monitors:
                monitor.cancel()

        if self._stop_reason == "idle" and not (result and result.get("finished")):
            result = error_result(self._idle_error())
            needs_notification = True
        elif self._stop_reason in ("deadline", "cost_cap") and result and result.get("stop_reason") == "terminated":
            result["stop_reason"] = self._stop_reason  # the job saw only the SIGTERM

        self._store.retry_seconds = min(self._settings.retry_seconds, _LAST_RETRY_SECONDS)
        if self._order.action == "train" and not await self._store_unstored_saves(result):
            return True  # with no outcome, which would say that the pod has nothing left to lose
        if result and needs_notification:
            await self._notify_failure(result)
        if not await self._store_outcome(result):
            await asyncio.sleep(min(LOG_READING_SECONDS, self._seconds_to_end()))
        if self._order.uses_network_volume:
            await asyncio.to_thread(shutil.rmtree, output_path(self._order, self._settings), ignore_errors=True)
        return False

    def _age(self) -> float:
        return self._clock.monotonic() - self._created

    def _seconds_to_end(self) -> float:
        """Return how long the pod may still take to end within its cap. One that has trained nothing has no limit.

        Such a pod has only its outcome to write, or was started again by a user who wants its saves.
        """
        if not self._has_run_job:
            return math.inf
        return max(0, self._order.cap_seconds - POD_ENDS_BEFORE_CAP_SECONDS - self._age())

    async def _read_request(self) -> dict[str, Any] | None:
        """Read the request from the store. Return None if RunPod has restarted a pod whose work is done."""
        order = self._order
        files = await self._store.read([order.request_key, order.outcome_key, order.stop_key, order.recover_key])
        if order.outcome_key in files:
            return None
        if order.stop_key in files or order.recover_key in files:
            self._request_stop("terminated")
            raise StoppedError
        request = records.parse_record(PodRequest, order.request_key, files)
        if request is None:
            raise JobError(
                "store",
                f"The pod cannot find its request in {self._store.job_url}. Check the pod's keys for the store, and "
                "its network volume.",
            )
        return request.input

    async def _run_start_command(self) -> None:
        command = self._order.start_command
        if not command:
            return
        ending = await supervise(["/bin/sh", "-c", command], on_event=lambda event: None, stop=self._stop)
        if ending.returncode and not ending.stopped:
            raise ending.error("runpod.start_command", "invalid_request")

    async def _run_within_limits(self, request: dict[str, Any]) -> Result | None:
        """Run the job within what is left of the pod's limits."""
        if self._stop.is_set():
            return None
        limited_request = with_remaining_limits(request, self._order, self._age())
        if limited_request is None:
            self._request_stop("cost_cap")
            return None
        if self._order.uses_network_volume:
            limited_request["params"]["output_path"] = str(output_path(self._order, self._settings))
        return await self._run_job(limited_request)

    async def _run_job(self, request: dict[str, Any]) -> Result | None:
        """Start the job's process and wait for its end. Return None if it died without a result."""
        job = self._job
        job.start({"id": self._order.run, "input": request}, queue_lock=job.folder / "turn")
        self._has_run_job = True
        kill_at = None
        while job.is_alive():
            if self._stop.is_set() and kill_at is None:
                job.signal(signal.SIGTERM)
                kill_at = self._clock.monotonic() + KILL_AFTER_SECONDS
            if kill_at is not None and (self._clock.monotonic() > kill_at or not self._seconds_to_end()):
                job.signal(signal.SIGKILL)
                break
            await asyncio.sleep(0.1)
        return job.result()

    async def _monitor_job(self) -> None:
        """Print the job's progress for the client, and stop the job at a limit or when it is idle."""
        printed_progress = None
        heartbeat_at = -math.inf
        while True:
            progress = self._job.progress()
            if progress != printed_progress or self._clock.monotonic() > heartbeat_at:
                printed_progress = progress
                heartbeat_at = self._clock.monotonic() + _HEARTBEAT_SECONDS
                with contextlib.suppress(OSError):
                    os.write(sys.stdout.fileno(), f"{progress_line(without_urls(progress))}\n".encode())
            if self._age() >= self._order.limit_seconds:
                self._request_stop("deadline")
            if self._age() >= self._order.cap_seconds - JOB_ENDS_BEFORE_CAP_SECONDS:
                self._request_stop("cost_cap")
            if await asyncio.to_thread(self._idle_timer.has_expired, progress):
                self._request_stop("idle")
            await asyncio.sleep(1)

    async def _monitor_stop_file(self) -> None:
        """Stop the job once a client has put the stop file into the store."""
        while True:
            await asyncio.sleep(_STOP_POLL_SECONDS[self._store.location.kind])
            with contextlib.suppress(JobError):
                if await self._store.read([self._order.stop_key]):
                    self._request_stop("terminated")

    def _request_stop(self, reason: PodStopReason) -> None:
        """Tell the job to save and end. The first reason is the one that is reported."""
        if not self._stop.is_set():
            log.info("The pod is ending its job (%s)", reason)
            self._stop_reason = reason
            self._stop.set()

    def _idle_error(self) -> JobError:
        minutes = self._order.idle_seconds / 60
        retry = "resume the job" if self._order.action == "train" else "send the request again"
        message = f"The pod made no progress for {minutes:g} minutes, and was removed. Check the log, and {retry}."
        return JobError("trainer", message)

    async def _notify_failure(self, result: Result) -> None:
        context = Context(settings=self._settings, job_id=self._order.run)
        notifications = Notifications(self._order.name, self._order.model, context)
        await notifications.tell_failure(JobError(result["code"], result["error"]))

    async def _store_unstored_saves(self, result: Result | None) -> bool:
        """Upload the saves that the job has left only on this disk. Return whether the store now has them all.

        The disk decides, and not the result, because a job that crashes or is killed leaves no result.
        """
        order = self._order
        result = result or {}
        progress = self._job.progress() or {}
        stored_step = max(order.from_step, progress.get("stored_step") or 0, result.get("steps_done") or 0)
        delivered = {lora["file"] for lora in result.get("loras") or []}
        seconds = min(_LAST_UPLOAD_SECONDS, self._seconds_to_end()) if self._has_run_job else _RECOVERY_UPLOAD_SECONDS
        try:
            saves = await asyncio.to_thread(saves_on_disk, order, self._settings, stored_step)
            newer = [save for save in saves if save.step > stored_step and not result.get("finished")]
            older = [save for save in saves if save.step < stored_step and not save.is_among(delivered)]
            async with asyncio.timeout(seconds):
                # The newer ones come last, because their record tells a client that the pod has nothing left to lose.
                has_skipped = await upload_skipped_saves(older, order, self._store)
                await upload_newer_saves(newer, order, self._store)
        except (JobError, OSError) as error:
            log.error("Not every save is in the store. %s", error)
            return False
        if has_skipped and result.get("status") == "success":
            result["warnings"] = [*result.get("warnings", []), order.recovery_warning]
        return True

    async def _store_outcome(self, result: Result | None) -> bool:
        """Write how the pod ended to the store, for the client. Return whether that worked."""
        ended = self._order.created + self._age()
        outcome = PodOutcome(result=without_urls(result), reason=self._stop_reason, ended=ended)
        try:
            async with asyncio.timeout(min(_LAST_UPLOAD_SECONDS, self._seconds_to_end() + _LAST_WRITE_SECONDS)):
                await self._store.put({self._order.outcome_key: outcome.dump()})
        except (JobError, TimeoutError):
            return False
        return True
