"""A pod's one job, watched from outside its process for a stop, the time limit and idleness."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import sys
import time
from typing import Any

from lorapod.core.cancellation import StoppedError, until
from lorapod.core.errors import JobError, Reason
from lorapod.core.files import size_of
from lorapod.core.redact import Redactor
from lorapod.core.results import Result, failure, publishable, without_links
from lorapod.core.settings import Settings
from lorapod.formats import records
from lorapod.formats.pod_order import PodOrder, PodOutcome, PodRequest, progress_line
from lorapod.formats.records import RESUME
from lorapod.process.detached import DetachedJob
from lorapod.process.supervisor import GRACE_SECONDS, supervise
from lorapod.stores.client import StoreClient
from lorapod.stores.url import parse_store_url
from lorapod.weights.cache_dirs import download_roots
from lorapod.worker.context import Context
from lorapod.worker.train.notifications import Notifications

log = logging.getLogger(__name__)
_LOOK_SECONDS = {"folder": 1.0, "s3": 2.0, "hf": 10.0}
_HEARTBEAT_SECONDS = 20.0
_KILL_SECONDS = GRACE_SECONDS + 20  # after a SIGTERM
_LAST_WORD_SECONDS = 120.0
READING_SECONDS = 10.0  # for a client to read the log, where that is all that a pod can leave


class PodWatchdog:
    def __init__(self, order: PodOrder) -> None:
        self._order, self._settings = order, Settings.from_env()
        self._store = StoreClient(
            parse_store_url(order.store, "The pod's store"), order.name, self._settings.retry_seconds
        )
        self._runner = DetachedJob(self._settings.state / "pod", None)
        self._idleness = Idleness(self._settings, order.idle_seconds)
        self._stop, self._reason = asyncio.Event(), ""

    async def work(self) -> bool:
        """Whether the results are safe in the store."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._halt, "terminated")
        tasks = [asyncio.create_task(each) for each in (self._watch(), self._listen())]
        result, has_run = None, False
        try:
            with contextlib.suppress(StoppedError):
                if (request := await until(self._stop.is_set, self._request())) is None:
                    return True
                await self._prepare()
                result, has_run = await self._train(request), True
        except JobError as error:
            log.error("%s", error)
            result = publishable(failure(error), Redactor())
        finally:
            for task in tasks:
                task.cancel()
        if self._reason == "idle" and not (result or {}).get("finished") and not _is_unstored(result):
            idle = f"The pod did nothing for {self._order.idle_seconds / 60:g} minutes, and was removed"
            result = failure(JobError("trainer", f"{idle}: see the log, and resume the job."))
            has_run = False
        elif result and self._reason == "deadline" and result.get("stop_reason") == "terminated":
            result["stop_reason"] = "deadline"
        if _is_unstored(result) and self._order.keeps_disk:
            return False
        if result and not has_run:  # or the job itself has told of its end
            notices = Notifications(
                self._order.name, self._order.model, Context(settings=self._settings, job_id=self._order.run)
            )
            await notices.tell_failure(JobError(result["code"], result["error"]))
        if not await self._report(result):
            await asyncio.sleep(READING_SECONDS)
        return True

    async def _request(self) -> dict[str, Any] | None:
        """None if RunPod has restarted a pod whose work is done."""
        order = self._order
        files = await self._store.read([order.request_key, order.outcome_key, order.stop_key])
        if order.outcome_key in files:
            return None
        if order.stop_key in files:
            self._halt("terminated")
            raise StoppedError
        if (request := records.parse(PodRequest, order.request_key, files)) is None:
            raise JobError("store", f"The pod finds no request in {self._store.location}: check its keys and volume.")
        return request.input

    async def _prepare(self) -> None:
        if command := self._order.start_command:
            ending = await supervise(["/bin/sh", "-c", command], on_event=lambda event: None, stop=self._stop)
            if ending.returncode and not ending.stopped:
                raise ending.error("runpod.start_command", "invalid_request")

    async def _train(self, request: dict[str, Any]) -> Result | None:
        """A LoRA that has not reached the store is sent again from this disk, until the pod counts as idle."""
        result, ready, give_up = None, time.time(), math.inf
        while not self._stop.is_set() and time.monotonic() < give_up and (limited := self._limited(request, ready)):
            newer = await self._run_once(limited)
            result = newer if not _is_unstored(result) or _settles(newer) else result
            if not _is_unstored(result):
                break
            give_up = min(give_up, time.monotonic() + self._order.idle_seconds)
        return result

    def _limited(self, request: dict[str, Any], ready: float) -> dict[str, Any] | None:
        """With what is left of the pod's time, and of the cap once its start is paid for."""
        order, params, now = self._order, dict(request["params"]), time.time()
        if math.isfinite(seconds := min(params.get("max_seconds") or math.inf, order.seconds_left(now))):
            params["max_seconds"] = max(1, seconds)
        if cap := params.get("max_cost_usd"):
            params["max_cost_usd"] = cap - order.usd_outside - max(0, ready - order.created) * order.usd_per_hour / 3600
            if params["max_cost_usd"] <= 0:
                self._halt("cost_cap")
                return None
        return request | {"params": params | {"usd_per_hour": order.usd_per_hour or None}}

    async def _run_once(self, request: dict[str, Any]) -> Result | None:
        runner, kill_at = self._runner, math.inf
        runner.start({"id": self._order.run, "input": request}, turn=runner.folder / "turn")
        while runner.is_alive():
            if self._stop.is_set() and kill_at == math.inf:
                runner.signal(signal.SIGTERM)
                kill_at = time.monotonic() + _KILL_SECONDS
            if time.monotonic() > kill_at:
                runner.signal(signal.SIGKILL)
                break
            await asyncio.sleep(0.1)
        return runner.result()

    async def _watch(self) -> None:
        shown, due = None, 0.0
        while True:
            if (progress := self._runner.progress()) != shown or time.monotonic() > due:
                shown, due = progress, time.monotonic() + _HEARTBEAT_SECONDS
                with contextlib.suppress(OSError):
                    os.write(sys.stdout.fileno(), f"{progress_line(progress)}\n".encode())
            if self._order.seconds_left(time.time()) <= 0:
                self._halt("deadline")
            if await asyncio.to_thread(self._idleness.is_too_long, progress):
                self._halt("idle")
            await asyncio.sleep(1)

    async def _listen(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS[self._store.place.kind])
            with contextlib.suppress(JobError):
                if self._order.stop_key in await self._store.keys(RESUME):
                    self._halt("terminated")

    async def _report(self, result: Result | None) -> bool:
        outcome = PodOutcome(result=result and without_links(result), reason=self._reason or None, ended=time.time())
        with contextlib.suppress(JobError, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await self._store.put({self._order.outcome_key: outcome.dump()})
                return True
        return False

    def _halt(self, reason: str) -> None:
        if not self._stop.is_set():
            log.info("The pod is ending its job (%s)", reason)
            self._reason = reason
            self._stop.set()


def _settles(result: Result | None) -> bool:
    """Whether a later try has stored the LoRA, or has found that the job is another worker's now."""
    return bool(result and (result.get("finished") or result.get("code") == "conflict" or _is_unstored(result)))


def _is_unstored(result: Result | None) -> bool:
    return bool(result and result.get("code") == "store" and result.get("reason") == Reason.LORA_NOT_STORED)


class Idleness:
    """A new phase or step counts as work, and so do files that grow, as in a download or in encoding."""

    def __init__(self, settings: Settings, seconds: float) -> None:
        self._folders, self._seconds = [settings.state / "scratch", *download_roots(settings)], seconds
        self._mark: object = None
        self._size: int | None = None
        self._since = self._weighed = time.monotonic()

    def is_too_long(self, progress: dict[str, Any] | None) -> bool:
        now = time.monotonic()
        if (mark := progress and (progress["phase"], progress["step"])) != self._mark:
            self._mark, self._size, self._since, self._weighed = mark, None, now, now
        elif now - self._weighed > self._seconds / 10:  # seldom, as it reads every folder
            size, self._weighed = sum(map(size_of, self._folders)), now
            self._since, self._size = self._since if self._size in (None, size) else now, size
        return now - self._since > self._seconds
