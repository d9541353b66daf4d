"""Starting the guard's process, and handing jobs to it.

An app may have hundreds of jobs in progress, so they share one guard. Jobs are handed over through a pipe, which
needs neither a lock nor the disk. A line holds a job's folder as a JSON string, and a line in reply confirms it.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from lorapod.process.standard_streams import OWN_CONSOLE

# A new guard must finish its imports first. On a busy machine, starting more guards would only make that slower.
_REPLY_SECONDS = 120


class GuardProcess:
    """The guard that this process has started last. It exits once its jobs have ended, and is then replaced."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._input: IO[bytes] | None = None
        self._confirmations: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._started_with: object = None

    def watch(self, job_folder: Path) -> None:
        """Have a guard watch the job's open run. A job with other keys or another home gets a guard of its own."""
        circumstances = (os.getpid(), job_folder.parents[1], dict(os.environ))
        with self._lock:
            if circumstances != self._started_with or not self._hand_over(job_folder):
                self._start(job_folder)
                self._started_with = circumstances

    def _hand_over(self, job_folder: Path) -> bool:
        """Send the job to the running guard, and return whether that has confirmed it."""
        assert self._input is not None
        with contextlib.suppress(OSError, queue.Empty):
            self._input.write(json.dumps(str(job_folder)).encode() + b"\n")
            return self._confirmations.get(timeout=_REPLY_SECONDS)
        return False

    def _start(self, job_folder: Path) -> None:
        guard = subprocess.Popen(
            [sys.executable, "-P", "-m", "lorapod.client.guard", str(job_folder)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=OWN_CONSOLE,
        )
        if self._input:
            self._input.close()
        self._input = guard.stdin
        self._confirmations = queue.SimpleQueue()
        threading.Thread(target=_read_confirmations, args=[guard, self._confirmations], daemon=True).start()


def _read_confirmations(guard: "subprocess.Popen[bytes]", confirmations: "queue.SimpleQueue[bool]") -> None:
    """Queue True for each job that the guard takes, and False once it has exited."""
    assert guard.stdout is not None
    with guard.stdout:
        for _ in guard.stdout:
            confirmations.put(True)
    confirmations.put(False)
    guard.wait()  # It leaves no zombie.
