"""A job's course: when a run has ended, whether another follows, and what the job's result is."""

import contextlib
import time
import uuid
from typing import Any

from lorapod.client.drivers.base import Driver, Ended, Running, TryLaterError
from lorapod.client.job_records import ENDED, JobRun
from lorapod.client.progress import note_loss
from lorapod.core.errors import JobError
from lorapod.core.results import Result, failure
from lorapod.formats.records import Attempt
from lorapod.runpod_api.http import UnreachableError

MOST_FRUITLESS = 3  # runs in a row that store no new step
_TRY_LATER_SECONDS = 30 * 60
_STOPS = {
    "cost_cap": "It has reached its spending cap.",
    "deadline": "It has reached its time limit.",
    "terminated": "It was stopped.",
}


class JobLifecycle:
    """Changes the driver's record, which the caller has locked. Any step may be cut short and taken again."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._record = driver, driver.record

    def look(self) -> None:
        record, driver = self._record, self._driver
        if run := record.open_run:
            if record.stop_asked and not run.told_to_stop:
                with contextlib.suppress(JobError):  # the look may end it another way
                    run.told_to_stop = driver.stop(run, force=False)
            seen = driver.look(run)
            if isinstance(seen, Running):
                record.state, record.detail = "stopping" if record.stop_asked else seen.state, seen.detail
                before, record.progress = record.progress.get("step"), seen.progress or record.progress
                if record.progress.get("loss") is not None and record.progress["step"] != before:
                    note_loss(driver.entry, record.progress["step"], record.progress["loss"])
            else:
                self._conclude(run, seen)
        elif record.stop_asked and record.state not in ENDED:
            self._stop("terminated", record.result or self._last_save())
        record.looked = time.time()

    def go_on(self, *, is_first: bool = False) -> None:
        """Starts a run if the job needs one. The first must start, or the job fails."""
        record, driver = self._record, self._driver
        if record.state != "paused" or record.stop_asked or time.time() < record.next_try:
            return None
        if reason := driver.is_at_limit():
            return self._stop(reason, record.result or self.saved_result())
        attempts, since = driver.store().attempts(), max([record.began, *(run.ended or 0 for run in record.runs)])
        step = max((each.save.step for each in attempts if each.save), default=0)
        run = JobRun(
            token=uuid.uuid4().hex[:12], sent=time.time(), earlier=[each.id for each in attempts], from_step=step
        )
        record.runs.append(run)
        record.state, record.detail = "starting" if record.where == "pod" else "queued", ""
        driver.entry.write(record)
        try:
            driver.start(run)
        except JobError as error:
            record.runs.pop()
            may_pass = isinstance(error, TryLaterError | UnreachableError) or error.code == "store"
            if is_first or not may_pass or record.next_try - since > _TRY_LATER_SECONDS:
                self._fail(error)
            else:
                record.state, record.detail = "paused", str(error)
                record.next_try = time.time() + driver.services.settle_seconds
        return None

    def saved_result(self) -> Result:
        """Of the newest save in the store, for a job that has left no result of its own."""
        store = self._driver.store()
        if not (attempts := store.attempts()):
            store.require_visible()
        return self._result_of(attempts)

    def _last_save(self) -> Result:
        """A job that is told to stop must end, also while its store cannot be read."""
        try:
            return self.saved_result()
        except JobError:
            if not self._record.stop_asked:
                raise
            return self._result_of([])

    def _result_of(self, attempts: list[Attempt]) -> Result:
        record = self._record
        save = max((each.save for each in attempts if each.save), key=lambda save: save.step, default=None)
        loras = [lora.model_dump(exclude_none=True) for lora in (save.picks or save.loras if save else [])]
        rest: dict[str, Any] = {"samples": [], "last_loras": [], "report": None, "warnings": []}
        return rest | {
            "status": "success",
            "job_name": record.name,
            "model": record.model,
            "store": record.store.url,
            "loras": loras,
            "steps_done": save.step if save else 0,
            "steps_total": record.steps_total,
            "finished": False,
            "stop_reason": "terminated",
        }

    def _conclude(self, run: JobRun, over: Ended) -> None:
        record, ended, run.ended = self._record, run.ended or time.time(), None
        result = over.result or self._last_save()  # which may raise, and leave the run open
        run.ended, record.result = ended, result
        reason = over.stop_reason or (over.result or {}).get("stop_reason")
        if result["status"] == "error":
            record.state, record.detail = "failed", result["error"]
        elif result["finished"]:
            record.state, record.detail = "finished", ""
        elif record.stop_asked:
            self._stop("terminated", result)
            record.detail = over.cause if over.stop_reason and not run.id and over.cause else record.detail
        elif reason and (over.stop_reason or not self._goes_on_after(reason)):
            self._stop(reason, result)
        else:
            self._pause(run, result, over.cause, at_deadline=reason == "deadline")

    def _goes_on_after(self, reason: str) -> bool:
        return reason == "terminated" or (reason == "deadline" and self._driver.resends_at_deadline)

    def _pause(self, run: JobRun, result: Result, cause: str, *, at_deadline: bool) -> None:
        record = self._record
        cause = "It reached its deadline." if at_deadline else cause or "Its worker was taken away."
        run.fruitless = result["steps_done"] <= run.from_step
        latest = [each.fruitless for each in record.runs if each.sent >= record.began][-MOST_FRUITLESS:]
        if latest == [True] * MOST_FRUITLESS:
            fix = "Raise max_seconds" if at_deadline else "See the log"
            message = f"{MOST_FRUITLESS} tries in a row saved no new step. {cause} {fix}, and resume the job."
            self._fail(JobError("runpod" if record.where != "local" else "trainer", message))
        else:
            record.state, record.detail = "paused", f"{cause} It goes on from step {result['steps_done']:,}."

    def _stop(self, reason: str, result: Result) -> None:
        record = self._record
        record.state, record.detail, record.result = "stopped", _STOPS[reason], result | {"stop_reason": reason}

    def _fail(self, error: JobError) -> None:
        record, error.job_name = self._record, self._record.name
        record.state, record.detail, record.result = "failed", str(error), failure(error)
