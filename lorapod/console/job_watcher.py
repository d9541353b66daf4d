"""A thread that follows one job, whether or not a browser is open. Pages only read what it has seen."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.client import Client, Job
from lorapod.client.progress import Glimpse
from lorapod.console.render import error_message

_LOG_CHARACTERS = 20_000


class JobWatcher:
    """The latest status, log, previews and curves of a job. Once the job ends, its files are downloaded to `out`."""

    def __init__(self, job: Job, out: Path, poll_seconds: float, *, resumes_paused: bool) -> None:
        self.job = job
        self.folder = out / job.name
        self.resumes_paused = resumes_paused  # whether a paused job is sent again, which can cost money
        self.status = job.status
        self.glimpse = Glimpse()
        self.log = ""
        self.result: dict[str, Any] | None = None  # set once the files are downloaded
        self.error: str | None = None  # why the rest may be out of date
        self._out = out
        if self.status.where == "local":
            self._status_seconds = min(1.0, poll_seconds)
            self._details_seconds = 1.0
        else:
            self._status_seconds = poll_seconds
            self._details_seconds = 5 * poll_seconds  # the details are read from a remote store
        self._next_details_at = 0.0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        """Whether the job has ended, and the download of its files has ended too."""
        return not self._thread.is_alive()

    def wait_for_files(self) -> None:
        """Wait until the files of a job that has ended are downloaded. For any other job, return at once."""
        if self.status.has_ended:
            self._thread.join()

    def _watch(self) -> None:
        with contextlib.closing(self.job):
            while True:
                try:
                    self._poll()
                except Exception as error:
                    self.error = error_message(error)
                if self.status.has_ended:
                    return
                time.sleep(self._status_seconds)

    def _poll(self) -> None:
        self.status = self.job.advance() if self.resumes_paused else self.job.refresh()
        self.error = self.status.trouble
        if self.status.has_ended or time.monotonic() > self._next_details_at:
            self._next_details_at = time.monotonic() + self._details_seconds
            self.log = self.job.log()[-_LOG_CHARACTERS:]
            self.glimpse = self.job.glimpse(self._out)
        if self.status.has_ended:
            self.result = self.job.fetch(self._out, recover=False)


class JobWatchers:
    """The watchers of all jobs that the console has started or shown."""

    def __init__(self, output: Path, make_client: Callable[[], Client]) -> None:
        self._output = output
        self._make_client = make_client
        self._lock = threading.RLock()
        self._by_id: dict[str, JobWatcher] = {}

    def of(self, job_id: str) -> JobWatcher:
        """Return the job's watcher, starting one only if the job has never had one."""
        with self._lock:
            return self._by_id.get(job_id) or self.watch(self._make_client().job(job_id))

    def watch(self, job: Job, *, resume_paused: bool = False) -> JobWatcher:
        """Make sure that a job is being watched. A watcher that has seen the job end is replaced by a new one.

        A job that the console did not start is only observed, unless `resume_paused` is set. Its files are copied
        to a folder named after its id.
        """
        with self._lock:
            watcher = self._by_id.get(job.id)
            if watcher and not (watcher.is_done or watcher.status.has_ended):
                watcher.resumes_paused |= resume_paused
                return watcher
            is_own_job = self._was_started_here(job)
            out = self._output if is_own_job else self._output / job.id
            poll_seconds = self._make_client().services.poll_seconds
            watcher = JobWatcher(job, out, poll_seconds, resumes_paused=is_own_job or resume_paused)
            self._by_id[job.id] = watcher
            return watcher

    def watch_unfinished_jobs(self) -> None:
        for job in self._make_client().jobs():
            if self._was_started_here(job) and not job.status.has_ended:
                self.watch(job)

    def _was_started_here(self, job: Job) -> bool:
        return job.folder.parent == self._output
