"""A job's changes of state: when a run has ended, whether another follows, and what the job's result is."""

import contextlib
import uuid

from lorapod.client.drivers.base import Driver, Ended, Running, TryLaterError
from lorapod.client.job_records import JobRun
from lorapod.client.own_files import OwnFiles, result_from_save
from lorapod.core.errors import JobError
from lorapod.core.results import Result, error_result
from lorapod.formats.records import DELETED
from lorapod.runpod_api.http import UnreachableError

_MAX_RUNS_WITHOUT_PROGRESS = 3  # The job fails after this many runs in a row that save no new step.
_START_RETRY_SECONDS = 30 * 60  # The job fails if its next run cannot start for this long.
_STOP_DETAILS = {
    "cost_cap": "The job has reached its spending cap.",
    "deadline": "The job has reached its time limit.",
    "terminated": "The job was stopped.",
}


class JobLifecycle:
    """The rules by which a job moves from state to state, wherever it runs.

    The methods change the driver's record. Each may be interrupted and called again.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._record = driver.record
        self._clock = driver.clock

    def poll(self) -> None:
        """Update the record from the job's open run, and deliver a pending stop request. This starts nothing."""
        record = self._record
        run = record.open_run
        if run:
            if record.stop_asked and not run.told_to_stop:
                with contextlib.suppress(JobError):  # The poll below may end the run in another way.
                    run.told_to_stop = self._driver.stop(run, force=False)
            observed = self._driver.poll(run)
            if isinstance(observed, Running):
                record.state = "stopping" if record.stop_asked else observed.state
                record.detail = observed.detail
            else:
                self._end_run(run, observed)
        elif record.stop_asked and not record.has_ended:
            self._mark_stopped("terminated", record.result or self._result_without_worker(is_stopping=True))
        record.looked = self._clock.now()

    def start_run_if_needed(self, *, is_first: bool = False) -> None:
        """Start a run if the job is paused and within its limits.

        If the first run after a submit or a resume cannot start, the job fails. A later run is retried for a while.
        """
        record = self._record
        if not self._may_start():
            return
        stop_reason = self._driver.limit_reached()
        if stop_reason:
            self._mark_stopped(stop_reason, record.result or self.result_without_run())
            return

        run = self._new_run()
        if not is_first and self._was_deleted(run):
            self._mark_failed(JobError("conflict", f"{record.name} has been deleted from its store."))
            return
        record.runs.append(run)
        record.state = "starting" if record.where == "pod" else "queued"
        record.detail = ""
        record.progress.pop("unstored_seconds", None)
        try:
            self._driver.job_folder.write(record)  # If the client is killed after this, the run can still be found.
            self._driver.start(run)
        except JobError as error:
            record.runs.pop()
            if is_first or not self._may_retry_start(error):
                self._mark_failed(error)
            else:
                record.state = "paused"
                record.detail = str(error)
                record.next_try = self._clock.now() + self._driver.services.settle_seconds

    def result_without_run(self) -> Result:
        """Build a result from the job's newest save in the store, for a job whose worker has left no result."""
        own_files = self._own_files()
        if not own_files.all_attempts:
            self._driver.store().require_visible()
        return result_from_save(self._record, own_files.newest_save())

    def _may_start(self) -> bool:
        record = self._record
        is_due = record.state == "paused" and not record.stop_asked and self._clock.now() >= record.next_try
        return is_due and self._driver.has_lock  # A process that has the lock may be starting a run at this moment.

    def _own_files(self) -> OwnFiles:
        return OwnFiles(self._record, self._driver.store())

    def _new_run(self) -> JobRun:
        own_files = self._own_files()
        return JobRun(
            token=uuid.uuid4().hex[:12],
            sent=self._clock.now(),
            earlier=[attempt.id for attempt in own_files.all_attempts],
            from_step=max((attempt.save.step for attempt in own_files.claims if attempt.save), default=0),
        )

    def _was_deleted(self, next_run: JobRun) -> bool:
        """Tell whether the job has trained, and the store no longer has a record of any worker."""
        record = self._record
        if len(next_run.earlier) > 1 or not (record.progress.get("step") or (record.result or {}).get("steps_done")):
            return False
        store = self._driver.store()
        if any(attempt.ended != DELETED for attempt in store.attempts()):
            return False
        store.require_visible()
        return True

    def _may_retry_start(self, error: JobError) -> bool:
        record = self._record
        is_temporary = isinstance(error, TryLaterError | UnreachableError) or error.code == "store"
        paused_since = max([record.began, *(run.ended or 0 for run in record.runs)])
        return is_temporary and record.next_try - paused_since <= _START_RETRY_SECONDS

    def _end_run(self, run: JobRun, ending: Ended) -> None:
        """Close the run, and decide whether the job has failed, finished or stopped, or needs another run."""
        record = self._record
        # Reading the store may raise, and the run must then stay open.
        result = ending.result or self._result_without_worker(is_stopping=bool(record.stop_asked or ending.stop_reason))
        result = self._without_unproved_loras(result)
        run.ended = self._clock.now()
        record.result = result

        worker_reason = (ending.result or {}).get("stop_reason")
        if result["status"] == "error":
            record.state = "failed"
            record.detail = result["error"]
        elif result["finished"]:
            record.state = "finished"
            record.detail = ""
        elif record.stop_asked:
            self._mark_stopped("terminated", result)
        elif ending.stop_reason:
            self._mark_stopped(ending.stop_reason, result)
        elif worker_reason and not self._resumes_after(worker_reason):
            self._mark_stopped(worker_reason, result)
        else:
            self._pause_or_fail(run, result, ending.cause, at_deadline=worker_reason == "deadline")

    def _resumes_after(self, worker_reason: str) -> bool:
        """Tell whether another run follows when a worker stops for this reason without a request from the user."""
        if worker_reason == "deadline":
            return self._driver.resumes_after_deadline
        return worker_reason == "terminated"

    def _pause_or_fail(self, run: JobRun, result: Result, cause: str, *, at_deadline: bool) -> None:
        """Pause the job until its next run, or fail it if too many runs in a row have saved no new step."""
        record = self._record
        if at_deadline:
            cause = "The attempt reached its time limit."
        elif not cause:
            cause = "The worker was shut down."
        run.fruitless = result["steps_done"] <= run.from_step

        if self._is_stuck():
            fix = "Raise max_seconds" if at_deadline else "Check the log"
            message = (
                f"{_MAX_RUNS_WITHOUT_PROGRESS} attempts in a row ended without saving a new step. {cause} {fix}, and "
                "resume the job."
            )
            self._mark_failed(JobError("trainer" if record.where == "local" else "runpod", message))
        else:
            record.state = "paused"
            record.detail = f"{cause} Training resumes from step {result['steps_done']:,}."

    def _is_stuck(self) -> bool:
        """Tell whether the latest runs all saved no new step. Runs from before the last resume do not count."""
        runs = [run for run in self._record.runs if run.sent >= self._record.began]
        latest_runs = runs[-_MAX_RUNS_WITHOUT_PROGRESS:]
        return len(latest_runs) == _MAX_RUNS_WITHOUT_PROGRESS and all(run.fruitless for run in latest_runs)

    def _result_without_worker(self, *, is_stopping: bool) -> Result:
        """Build a result from the newest save. A job that no run follows gets one even while its store is down."""
        try:
            return self.result_without_run()
        except JobError:
            if not is_stopping:
                raise
            return result_from_save(self._record, None)

    def _without_unproved_loras(self, result: Result) -> Result:
        """Drop the LoRAs of a worker that stopped before it had shown that the job owns its name."""
        if result.get("loras") and not result["finished"] and not self._record.recovered_folder_of(result):
            with contextlib.suppress(JobError):  # `Job.fetch` checks again.
                if not self._own_files().is_proved:
                    return result_from_save(self._record, None) | {"stop_reason": result["stop_reason"]}
        return result

    def _mark_stopped(self, stop_reason: str, result: Result) -> None:
        self._record.detail = _STOP_DETAILS[stop_reason]
        self._record.result = result | {"stop_reason": stop_reason}
        self._record.state = "stopped"

    def _mark_failed(self, error: JobError) -> None:
        error.job_name = self._record.name
        self._record.detail = str(error)
        self._record.result = error_result(error)
        self._record.state = "failed"
