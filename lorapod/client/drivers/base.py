"""What the three places have in common."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorapod.client.job_records import JobFolder, JobRecord, JobRun, State
from lorapod.client.job_store import JobStore
from lorapod.client.services import Services
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.formats.records import Attempt


@dataclass(frozen=True)
class Running:
    state: State
    detail: str = ""
    progress: dict[str, Any] | None = None


@dataclass(frozen=True)
class Ended:
    """With neither a result nor a stop_reason, the run was lost, and another may go on."""

    result: Result | None = None
    stop_reason: str | None = None
    cause: str = ""


class TryLaterError(JobError):
    """Nothing was started, and the same may work in a while."""


class Driver(abc.ABC):
    resends_at_deadline = False

    def __init__(self, services: Services, entry: JobFolder, record: JobRecord, store: Callable[[], JobStore]) -> None:
        self.services, self.entry, self.record, self.store = services, entry, record, store

    @abc.abstractmethod
    def start(self, run: JobRun) -> None:
        """Raises only if nothing has started. If that is not known, the run is left without an id."""

    @abc.abstractmethod
    def look(self, run: JobRun) -> Running | Ended: ...

    @abc.abstractmethod
    def stop(self, run: JobRun, *, force: bool) -> bool:
        """Whether it could be told."""

    def is_at_limit(self) -> str | None:
        """The stop_reason, if another run must not start."""
        return None

    def own_attempts(self, run: JobRun, job_id: str | None) -> list[Attempt]:
        """With no `job_id`, whichever have come since the run began."""
        attempts = self.store().attempts()
        return [each for each in attempts if each.id not in run.earlier and job_id in (None, each.job_id)]

    def stored_result(self, attempts: list[Attempt]) -> Result | None:
        """Of the last of them, if it ended in order. The store's may be an earlier attempt's."""
        result = self.store().result() if attempts and attempts[-1].ended else None
        return result if result and attempts[-1].ended == (result.get("stop_reason") or result.get("code")) else None
