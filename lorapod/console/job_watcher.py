"""A job, followed on a thread of its own whether or not a page is open. Pages only read what it has seen."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from lorapod.client import Job
from lorapod.client.progress import Glimpse
from lorapod.console.render import cause

_LOG_CHARACTERS = 20_000


class JobWatcher:
    def __init__(self, job: Job, out: Path, pause: float, *, goes_on: bool) -> None:
        """It sends a paused job again only if it `goes_on`."""
        self.job, self.folder, self.goes_on = job, out / job.name, goes_on
        self.status, self.glimpse, self.log = job.status, Glimpse(), ""
        self.result: dict[str, Any] | None = None  # once its files are here
        self.trouble: str | None = None
        self._out, self._is_local, self._pause = out, job.status.where == "local", pause
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def _follow(self) -> None:
        due = 0.0
        with contextlib.closing(self.job):
            while True:
                try:
                    self.status = status = self.job.advance() if self.goes_on else self.job.refresh()
                    self.trouble = status.trouble
                    if status.has_ended or time.monotonic() > due:
                        due = time.monotonic() + (1 if self._is_local else 5 * self._pause)
                        self.log = self.job.log()[-_LOG_CHARACTERS:]
                        self.glimpse = self.job.glimpse(self._out)
                    if status.has_ended:
                        self.result = self.job.fetch(self._out)
                except Exception as error:
                    self.trouble = cause(error)
                if self.status.has_ended:
                    return
                time.sleep(min(1, self._pause) if self._is_local else self._pause)
