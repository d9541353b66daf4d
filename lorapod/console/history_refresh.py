"""The slow work behind the History page, which itself only reads this computer's records."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from lorapod.client import Client, Job
from lorapod.console.job_watchers import JobWatchers
from lorapod.console.render import error_message
from lorapod.core.errors import JobError

_POLLS_BETWEEN = 10  # A refresh lists the account's pods, and RunPod limits how often that may be done.


class HistoryRefresh:
    """Polls all jobs, finds the pods that other computers have started, and downloads previews for the thumbnails."""

    def __init__(self, watchers: JobWatchers, make_client: Callable[[], Client]) -> None:
        self.trouble: str | None = None  # why the states may be out of date
        self._watchers = watchers
        self._make_client = make_client
        self._lock = threading.Lock()
        self._is_running = False
        self._due_at = 0.0
        self._download_lock = threading.Lock()
        self._downloaded: set[tuple[str, int]] = set()  # each job's id, with the step at which it was

    def request(self, without_thumbnail: Sequence[Job]) -> None:
        """Start a refresh in the background, unless one is running or has just ended."""
        with self._lock:
            if self._is_running or time.monotonic() < self._due_at:
                return
            self._is_running = True
        threading.Thread(target=self._refresh, args=(without_thumbnail,), daemon=True).start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Download nothing while the block deletes a job, so that none of its files comes back."""
        with self._download_lock:
            yield

    def _refresh(self, without_thumbnail: Sequence[Job]) -> None:
        with self._make_client() as client:
            try:
                troubles = [status.trouble for status in client.statuses()]
                self.trouble = next(filter(None, [client.trouble, *troubles]), None)
                for job in without_thumbnail:
                    self._download_previews(job)
            except Exception as error:
                self.trouble = error_message(error)
            finally:
                self._due_at = time.monotonic() + _POLLS_BETWEEN * client.services.poll_seconds
                self._is_running = False

    def _download_previews(self, job: Job) -> None:
        # Its store may be down, or the job may have been deleted. Its row then has no thumbnail.
        with self._download_lock, contextlib.closing(job), contextlib.suppress(JobError, OSError):
            attempt = (job.id, job.status.step)
            if attempt not in self._downloaded:
                self._downloaded.add(attempt)
                job.glimpse(self._watchers.copy_of(job).out)
