"""What earlier jobs mean for a new request: one may be the same job, have its name, or be billing beside it."""

import contextlib
import itertools
import re
import secrets
from typing import Any

from lorapod.client.job import Job
from lorapod.client.job_folders import JobHistory
from lorapod.client.job_records import JobRecord, Where
from lorapod.client.job_store import JobStore
from lorapod.client.offers.stored_job import is_name_in_use
from lorapod.client.resume import saved_step
from lorapod.client.services import Services
from lorapod.client.status import Status, status_of
from lorapod.client.store_access import StoreAccess
from lorapod.core.errors import JobError

# These name a job or limit its bill. They do not change the LoRA that it makes.
_LABELS_AND_LIMITS = ("name", "metadata", "max_cost_usd", "max_seconds", "usd_per_hour")
_MAX_STEM_LENGTH = 100  # It leaves room for a suffix.
_STORE_RETRY_SECONDS = 3  # someone is waiting


class EarlierJobs:
    """This computer's training jobs, as they were recorded when this object was made.

    A job that was deleted, or that failed before its first save, has left nothing and does not count.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        entries = JobHistory(services.home).entries()
        latest_first = [(folder, record) for folder, record in reversed(entries) if self._counts(record)]
        self._entries = sorted(latest_first, key=lambda entry: entry[1].has_ended)

    def same_as(self, request: dict[str, Any], where: Where) -> Job | None:
        """Return the job that was asked to train the same, under any name or cap. One in progress comes first.

        Files are compared by their paths, so this is only for datasets that are never changed in place.
        """
        wanted = _training_params(request)
        for folder, record in self._entries:
            is_candidate = (record.model, record.where) == (request.get("model"), where)
            with contextlib.suppress(JobError):  # A damaged request must not stand in the way of new jobs.
                if is_candidate and _training_params(folder.read_requests().asked) == wanted:
                    return Job(self._services, folder)
        return None

    def named(self, name: str) -> Job | None:
        """Return the job that has the name. Case does not count, as on many disks it would be the same folder."""
        folders = (folder for folder, record in self._entries if record.name.casefold() == name.casefold())
        return next((Job(self._services, folder) for folder in folders), None)

    def unended_ids(self) -> set[str]:
        """Return the ids of the jobs that had not ended. Nothing is polled."""
        return {folder.path.name for folder, record in self._entries if not record.has_ended}

    def in_progress(self) -> list[Status]:
        """Poll the jobs that had not ended, and return the statuses of those that still have not."""
        statuses = []
        for folder, record in self._entries:
            if not record.has_ended:
                with contextlib.closing(Job(self._services, folder)) as job:
                    statuses.append(job.refresh())
        return [status for status in statuses if not status.has_ended]

    def free_name(self, name: str) -> str:
        """Return a name like this one, such as "anna-2", that is free here and in the store of the job that has it."""
        stem = re.sub(r"-\d{1,3}$", "", name)[:_MAX_STEM_LENGTH]
        access = next((record.store for _, record in self._entries if record.name.casefold() == name.casefold()), None)
        if access:
            numbered = (f"{stem}-{number}" for number in itertools.count(2))
            with contextlib.suppress(JobError):
                return next(each for each in numbered if not (self.named(each) or is_stored_name(access, each)))
        return f"{stem}-{secrets.token_hex(3)}"  # The store is unknown or down, and cannot have this one.

    def _counts(self, record: JobRecord) -> bool:
        if record.state == "failed":
            return saved_step(status_of(record, self._services.clock.now())) > 0
        return not record.is_deleted


def is_stored_name(access: StoreAccess, name: str) -> bool:
    """Tell whether a job, which any computer may have started, has the name in a store."""
    with contextlib.closing(JobStore(access, name, _STORE_RETRY_SECONDS)) as store:
        return is_name_in_use(store, access, name)


def _training_params(request: dict[str, Any]) -> dict[str, Any]:
    params = request.get("params") or {}
    return {key: value for key, value in params.items() if key not in _LABELS_AND_LIMITS and value is not None}
