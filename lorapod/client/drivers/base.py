"""The interface between a job's lifecycle and the place where the job runs."""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorapod.client.job_folders import Edit, JobFolder
from lorapod.client.job_records import JobRun, State
from lorapod.client.job_store import JobStore
from lorapod.client.own_files import result_of_attempt
from lorapod.client.progress import append_loss
from lorapod.client.services import Services
from lorapod.client.stored_pictures import StoredPictures
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.formats.records import StoredAttempt


@dataclass(frozen=True)
class Running:
    """A driver's report that a run has not ended."""

    state: State
    detail: str = ""  # a sentence for the user


@dataclass(frozen=True)
class Ended:
    """A driver's report that a run has ended. With no result and no stop reason, it was lost and another may follow."""

    result: Result | None = None  # the worker's result, or a failure
    stop_reason: str | None = None  # If it is set, no other run follows.
    cause: str = ""  # a sentence for the user, in case the run was lost


class TryLaterError(JobError):
    """A failure to start a run that may pass, such as GPUs being sold out. Nothing was started."""


class Driver(abc.ABC):
    """The way to start, poll and stop runs in one kind of place. It may change the record and the run it is given."""

    resumes_after_deadline = False  # whether a run that stops at its time limit is followed by another

    def __init__(self, services: Services, job_folder: JobFolder, edit: Edit, store: Callable[[], JobStore]) -> None:
        self.services = services
        self.clock = services.clock
        self.job_folder = job_folder
        self.record = edit.record
        self.has_lock = edit.has_lock
        self.store = store  # It is a function, so that the store is opened only if it is needed.

    @abc.abstractmethod
    def start(self, run: JobRun) -> None:
        """Start the run. Raise only if it surely has not started; if that is unknown, leave the run without an id."""

    @abc.abstractmethod
    def poll(self, run: JobRun) -> Running | Ended:
        """Find out how the run is doing."""

    @abc.abstractmethod
    def stop(self, run: JobRun, *, force: bool) -> bool:
        """Ask the run to save and stop, or with `force` end it at once. Return False if that must be asked again."""

    def interrupt(self, run: JobRun) -> bool:
        """End the run at once, as a forced `stop` does, but keep LoRAs that only its machine holds."""
        return self.stop(run, force=True)

    def enforce_limits(self, run: JobRun) -> bool:
        """End the run's bill if it is past a limit, as `poll` does, but with no store. Return whether it bills on."""
        return False

    def record_progress(self, progress: dict[str, Any] | None) -> None:
        """Record the worker's latest progress report, if there is one."""
        if not progress:
            return
        if progress.get("loss") is not None and progress["step"] != self.record.progress.get("step"):
            append_loss(self.job_folder, progress["step"], progress["loss"])
        self.record.progress = progress

    def limit_reached(self) -> str | None:
        """Return the job's stop reason if no other run may start, and otherwise None."""
        return None

    def attempts_of(self, run: JobRun, job_id: str | None) -> list[StoredAttempt]:
        """Return the store's attempts with that job id since the run began. With no id, return all since then."""
        if self.record.action == "generate":  # It records none.
            return []
        new_attempts = [attempt for attempt in self.store().attempts() if attempt.id not in run.earlier]
        if job_id is None:
            return new_attempts
        return [attempt for attempt in new_attempts if attempt.job_id == job_id]

    def stored_result(self, attempts: list[StoredAttempt]) -> Result | None:
        """Return the result of the last of the attempts, if that attempt ended cleanly and stored one."""
        if self.record.action == "generate":
            with contextlib.closing(StoredPictures(self.services, self.job_folder, self.record)) as stored:
                return stored.result()
        if not attempts:
            return None
        return result_of_attempt(self.store(), attempts[-1])
