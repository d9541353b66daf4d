"""Finding this computer's jobs from their records alone, quickly enough to do so every few seconds."""

import contextlib
import threading

from lorapod.client.job import Job
from lorapod.client.job_folders import JobHistory
from lorapod.client.services import Services
from lorapod.core.errors import JobError
from lorapod.core.validation import format_value
from lorapod.formats.pod_order import JobAction

_ACTIONS: tuple[JobAction, ...] = ("train", "generate")


def job_with_id(services: Services, job_id: str) -> Job:
    """Return the job with exactly that id. Unlike `Client.job`, this never asks RunPod.

    Raises:
        JobError: There is no such job.
    """
    for action in _ACTIONS:
        job_folder = JobHistory(services.home, action).with_id(job_id)
        if job_folder:
            return Job(services, job_folder)
    raise JobError("invalid_request", f"There is no job {format_value(job_id)}. It may have been deleted.")


def working_folder_of(services: Services, job_id: str) -> str | None:
    """Return the folder from which a training job's relative paths count, if it is known."""
    job_folder = JobHistory(services.home).with_id(job_id)
    return job_folder.read().cwd or None if job_folder else None


class ActiveJobs:
    """A search for the jobs that have not ended or that keep a pod. Other records are read again only if changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_versions: dict[JobAction, dict[str, tuple[int, int]]] = {action: {} for action in _ACTIONS}

    def find(self, services: Services) -> list[Job]:
        with self._lock:
            return [job for action in _ACTIONS for job in self._find_of_action(services, action)]

    def _find_of_action(self, services: Services, action: JobAction) -> list[Job]:
        history = JobHistory(services.home, action)
        versions = history.versions()
        jobs = []
        for job_id, _ in versions.items() - self._idle_versions[action].items():
            job_folder = history.folder(job_id)
            with contextlib.suppress(JobError):
                record = job_folder.read()
                if record.kept_runs or not record.has_ended:
                    del versions[job_id]
                    jobs.append(Job(services, job_folder))
        self._idle_versions[action] = versions
        return jobs
