"""A thread that follows one job, whether or not a browser is open. Pages only read what it has seen."""

import contextlib
import math
import threading
import time
from pathlib import Path

from lorapod.client import Job, Status
from lorapod.client.progress import Glimpse, glimpse_of_result
from lorapod.client.services import Services
from lorapod.client.sync import interrupted_by
from lorapod.console.job_commands import JobCommands
from lorapod.console.job_copy import JobCopy
from lorapod.console.render import error_message
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.formats.records import LOG_KEY

_LOG_CHARACTERS = 20_000


class JobWatcher:
    """The latest log, previews and curves of a job. Once the job ends, its files are downloaded to `folder`.

    The thread runs only while there is something to follow. `wake` starts it again, as after a resume.
    """

    def __init__(self, job: Job, services: Services, output: Path, commands: JobCommands) -> None:
        self.job = job
        self.commands = commands
        self.copy = JobCopy(job, output)
        self.folder = self.copy.folder
        self.resumes_paused = False  # whether a paused job is sent again, which can cost money
        self.wants_files = False  # Without it, only the status is followed.
        self.glimpse = Glimpse()
        self.log = ""
        self._services = services
        self._result: Result | None = None
        self._poll_error: str | None = None
        self._files_error: str | None = None
        self._handled_end: object = None  # the end of the job for which a download was last tried
        self._next_details_at = 0.0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._interrupt = threading.Event()
        self._is_closed = False
        is_local = job.status.where == "local"
        self._status_seconds = min(1.0, services.poll_seconds) if is_local else services.poll_seconds
        self._details_seconds = 1.0 if is_local else 5 * services.poll_seconds  # A remote store is slow to read.

    @property
    def status(self) -> Status:
        """The status in the job's record, which shows at once what another tab or process has done."""
        return self.commands.apply_to(self.job.status)

    @property
    def result(self) -> Result | None:
        """The result of a job that has ended, once its LoRAs are here. `copy.find` gives the paths of its files."""
        return self._result if self.status.has_ended else None

    @property
    def error(self) -> str | None:
        """Why the rest may be out of date."""
        return self._poll_error or self._files_error

    @property
    def is_done(self) -> bool:
        """Whether the job has ended, and the download of its files has ended too, or has failed."""
        return _end_of(self.status) == self._handled_end

    def wake(self) -> None:
        """Start the thread if the job needs following, or if a download that has failed is due for another try."""
        with self._changed:
            if self._thread is None and self._has_work():
                self._thread = threading.Thread(target=self._watch, name=f"watch {self.job.id}", daemon=True)
                self._thread.start()

    def wait_for_files(self) -> None:
        """Wait until the files of a job that has ended are downloaded. For any other job, return at once."""
        with self._changed:
            self.wake()
            self._changed.wait_for(lambda: self._thread is None or self.is_done or not self.status.has_ended)

    def close(self) -> None:
        """Tell the thread to end, even in the middle of a transfer. The job keeps running."""
        with self._changed:
            self._is_closed = True
            self._interrupt.set()

    def join(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._thread is None, seconds)

    def _has_work(self) -> bool:
        if self._is_closed:
            return False
        try:
            status = self.status
        except JobError:  # The job has been deleted.
            return False
        return not status.has_ended or bool(status.kept_pods) or self._are_details_due(status)

    def _are_details_due(self, status: Status) -> bool:
        if not self.wants_files:
            return False
        is_time = time.monotonic() >= self._next_details_at
        return is_time or (status.has_ended and _end_of(status) != self._handled_end)

    def _watch(self) -> None:
        while True:
            with contextlib.suppress(KeyboardInterrupt), interrupted_by(self._interrupt):
                self._poll()
            with self._changed:
                self._changed.notify_all()
                if not self._has_work():
                    self.job.close()
                    self._services.close()
                    self._thread = None
                    return
            self._interrupt.wait(self._status_seconds)

    def _poll(self) -> None:
        if self._is_closed:
            return
        try:
            if self._result is None and self.wants_files and self.status.has_ended:
                self._show_files_at_hand()
            status = self.job.advance() if self.resumes_paused else self.job.refresh()
            self._poll_error = status.trouble
            if not status.has_ended:
                self._result = None
                self._handled_end = None
                self._next_details_at = min(self._next_details_at, time.monotonic() + self._details_seconds)
            if self._are_details_due(status):
                self._update_details(status)
        except Exception as error:
            self._poll_error = error_message(error)
        if self._poll_error:
            self._services.close()  # The next poll then uses a key that was entered meanwhile.

    def _update_details(self, status: Status) -> None:
        try:
            if status.has_ended:
                self._download_files(status)
            else:
                self._read_details()
            self._files_error = None
        except Exception as error:
            self._files_error = error_message(error)
        is_complete = status.has_ended and not self._files_error
        self._next_details_at = math.inf if is_complete else time.monotonic() + self._details_seconds
        self._handled_end = _end_of(status) if status.has_ended else None

    def _read_details(self) -> None:
        self.log = self.job.log()[-_LOG_CHARACTERS:] or self.log
        if self.job.action == "train":
            glimpse = self.job.glimpse(self.copy.out)
            if glimpse.previews or not self.glimpse.previews:  # Another job may have taken its name in the store.
                self.glimpse = glimpse

    def _download_files(self, status: Status) -> None:
        self._show_files_at_hand()
        if status.state == "finished" and self._result and self._result == self.copy.downloaded_result():
            return
        self._read_details()
        self._result = self.job.fetch(self.copy.out, recover=False)

    def _show_files_at_hand(self) -> None:
        """Show what an earlier download has left, so that it does not depend on the store."""
        result = self.copy.result()
        if not (result and all(self.copy.find(lora["file"]) for lora in result["loras"])):
            self._result = None
            return
        self._result = result
        self.glimpse = glimpse_of_result(result, self.folder)
        log_file = self.copy.find(LOG_KEY)
        if self.status.where != "endpoint":
            self.log = self.job.log()[-_LOG_CHARACTERS:]
        elif log_file:
            self.log = log_file.read_text(encoding="utf-8", errors="replace")[-_LOG_CHARACTERS:]


def _end_of(status: Status) -> object:
    """Return a value that changes when a job ends again, or a kept pod gives it a newer save."""
    return (status.state, status.runpod_id, status.result)
