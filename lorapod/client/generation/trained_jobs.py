"""The training jobs that a `generate` request names."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client.download import pull_saves
from lorapod.client.job import Job
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRecord
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.takeover import JobSearch, Site
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.suggestions import did_you_mean
from lorapod.core.urls import is_link
from lorapod.formats.records import Save, SavedLora
from lorapod.run_state.trained_job import TrainedJob, is_intact


class UnknownJobError(JobError):
    """A name belongs to no job on this computer, and to none in the store that was searched."""


@dataclass(frozen=True, kw_only=True)
class NamedJob:
    """A job with saves.

    Attributes:
        name: Its name in its store. The request may have given its id.
        record: This computer's record of it, if there is one.
        asked_params: The params that it was trained with, if this computer started it.
    """

    name: str
    store: StoreAccess
    trained: TrainedJob
    record: JobRecord | None = None
    asked_params: dict[str, Any] | None = None

    @property
    def was_trained_remotely(self) -> bool:
        return self.record is not None and self.record.where != "local"

    def is_found_in(self, services: Services, store: StoreAccess, loras: list[SavedLora]) -> bool:
        """Tell whether a worker that looks this name up in that store gets this job, with these files."""
        if not _is_same_store(store, self.store):
            return False
        if self.record is None:
            return True
        with contextlib.suppress(JobError), contextlib.closing(services.open_store(store, self.name)) as job_store:
            owner = job_store.find_job(self.name)
            owners_loras = [lora for save in owner.saves.saves for lora in save.loras]
            return owner.saves.loras == self.trained.saves.loras and all(lora in owners_loras for lora in loras)
        return False

    def provide(self, services: Services, loras: list[SavedLora], scratch: Path) -> list[Path]:
        """Return the verified files on this computer. Those that `pull` has not downloaded yet go to `scratch`."""
        paths = {}
        needed = []
        for lora in loras:
            pulled = Path(self.record.out, self.name, lora.file) if self.record else None
            if pulled and lora.sha256 and is_intact(pulled, lora):
                paths[lora.key] = pulled
            else:
                paths[lora.key] = scratch / str(len(paths)) / lora.file
                paths[lora.key].parent.mkdir(parents=True, exist_ok=True)
                needed.append(Save(step=lora.step, loras=[lora]))
        if needed:
            with contextlib.closing(services.open_store(self.store, self.name)) as store:
                pull_saves(store, needed, paths, scratch, lambda file: None)
        return [paths[lora.key] for lora in loras]


def find_named_job(
    services: Services, name: str, other_store: Callable[[], StoreAccess], *, is_store_given: bool
) -> NamedJob:
    """Return the job of that name in the store that the request gives, or else the one that `pull` means.

    One that has no record here is looked for in the other store, even if that is only a default.
    """
    history = JobHistory(services.home)
    job_folder = history.find(name)
    if job_folder and not is_store_given:
        return _recorded_job(services, job_folder, name)

    access = other_store()
    for folder, record in reversed(history.named(name)):
        if record.name == name and _is_same_store(record.store, access):
            return _recorded_job(services, folder, name)
    with contextlib.closing(services.open_store(access, name)) as store:
        if store.attempts() or store.result():
            return NamedJob(name=name, store=access, trained=store.find_job(name))
        if job_folder:  # The store was given only for a remote worker's files.
            return _recorded_job(services, job_folder, name)
        store.require_visible()
    advice = did_you_mean(name, history.names())
    raise UnknownJobError(
        "invalid_request",
        f"There is no job named {name} on this computer or in {access.url}. "
        + (advice or "`lorapod jobs` lists your jobs. For a job from elsewhere, pass its store with --store."),
    )


def _current_job(services: Services, job_folder: JobFolder, name: str) -> JobFolder:
    """Return the job that has the name now. Another server may have deleted or replaced an endpoint's job."""
    record = job_folder.read()
    if not (record.is_shared and record.endpoint and record.name == name):  # An id means one job for good.
        return job_folder
    site = Site(record.endpoint, record.store)
    # The saves may be readable even if RunPod is down, or the endpoint is gone.
    with contextlib.suppress(JobError), contextlib.closing(JobSearch(services, site, name)) as search:
        job_folder = search.latest()
        search.catch_up(job_folder)
    return job_folder


def _recorded_job(services: Services, job_folder: JobFolder, name: str) -> NamedJob:
    job_folder = _current_job(services, job_folder, name)
    with contextlib.closing(Job(services, job_folder)) as job:
        job.refresh()
        record = job_folder.read()
        is_in_folder_here = record.where == "local" and not is_link(record.store.url)
        if is_in_folder_here and record.state == "finished" and not Path(record.store.url, job.name).exists():
            raise JobError(
                "invalid_request",
                f"{job.name} is no longer in {record.store.url}. If you moved it, set {param_name('store')} to the "
                f"place that now holds the folder {job.name}.",
            )
        trained = job.trained()
        params = job.request.get("params")
        return NamedJob(name=job.name, store=record.store, trained=trained, record=record, asked_params=params)


def _is_same_store(one: StoreAccess, other: StoreAccess) -> bool:
    return (one.url, one.volume, one.s3_url) == (other.url, other.volume, other.s3_url)
