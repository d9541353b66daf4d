"""The console's way to its jobs: each one's record, files and watcher. Nothing here waits for the network."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lorapod.client import Client, Job
from lorapod.client.recorded_jobs import ActiveJobs, job_with_id
from lorapod.console.job_commands import JobCommands
from lorapod.console.job_copy import JobCopy
from lorapod.console.job_watcher import JobWatcher
from lorapod.core.errors import JobError

_CLOSE_SECONDS = 2


class JobWatchers:
    """The watchers of all jobs that the console has started or shown."""

    def __init__(self, output: Path, make_client: Callable[[], Client]) -> None:
        self._output = output
        self._make_client = make_client
        self._lock = threading.RLock()
        self._by_id: dict[str, JobWatcher] = {}
        self._being_deleted: collections.Counter[str] = collections.Counter()
        self._active_jobs = ActiveJobs()
        self._is_closed = False

    def job(self, job_id: str) -> Job:
        """Return a new handle on the job with exactly that id, or raise. No watcher is started."""
        return job_with_id(self._make_client().services, job_id)

    def copy_of(self, job: Job) -> JobCopy:
        """Tell where the job's files are on this computer. No watcher is started."""
        return JobCopy(job, self._output)

    def active_jobs(self) -> list[Job]:
        """Return the jobs that have not ended or that keep a pod, whoever started them."""
        return self._active_jobs.find(self._make_client().services)

    def of(self, job_id: str, *, with_files: bool = True) -> JobWatcher:
        """Return the job's watcher, which follows the job again if it has been resumed.

        A job that the console did not start is only observed: if it pauses, it is not sent again.

        Args:
            with_files: Also download a training job's previews and files, from now on.
        """
        with self._lock:
            if self._being_deleted[job_id]:
                raise JobError("conflict", "This job is being deleted.")
            watcher = self._by_id.get(job_id) or self._add(job_id)
            watcher.wants_files |= with_files and watcher.job.action == "train"
            watcher.wake()
            return watcher

    def watch(self, job: Job, *, resume_paused: bool = False) -> JobWatcher:
        """Follow a job that was just started or resumed, and download its files when it ends."""
        watcher = self.of(job.id)
        watcher.resumes_paused |= resume_paused
        watcher.wants_files = True
        watcher.wake()
        return watcher

    def watch_unfinished_jobs(self) -> None:
        for job in self.active_jobs():
            if self._was_started_here(job):
                self.watch(job)

    def forget(self, job_id: str) -> None:
        """End the job's watcher, and wait until it writes no more files."""
        with self._lock:
            watcher = self._by_id.pop(job_id, None)
        if watcher:
            watcher.close()
            watcher.join()

    @contextlib.contextmanager
    def forgetting(self, job_id: str) -> Iterator[None]:
        """Forget a job that the block deletes. Meanwhile, no open page can start another watcher for it."""
        with self._lock:
            self._being_deleted[job_id] += 1
        try:
            self.forget(job_id)
            yield
        finally:
            with self._lock:
                self._being_deleted[job_id] -= 1

    def close(self) -> None:
        """End all watchers. One that waits for RunPod's answer is left behind, and ends when that comes."""
        with self._lock:
            self._is_closed = True
            watchers = list(self._by_id.values())
        for watcher in watchers:
            watcher.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for watcher in watchers:
            watcher.join(max(0, deadline - time.monotonic()))

    def _add(self, job_id: str) -> JobWatcher:
        services = self._make_client().services
        watcher = JobWatcher(
            job_with_id(services, job_id), services, self._output, JobCommands(lambda: self.job(job_id))
        )
        watcher.resumes_paused = self._was_started_here(watcher.job)
        if self._is_closed:
            watcher.close()
        self._by_id[job_id] = watcher
        return watcher

    def _was_started_here(self, job: Job) -> bool:
        return job.folder.is_relative_to(self._output)
