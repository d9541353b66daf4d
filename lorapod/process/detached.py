"""One job outside RunPod's queue, as a process of its own: on this computer, or on a pod.

It meets whoever started it in a folder, so either may outlive the other.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.core.files import atomic_write, locked


@dataclass(frozen=True)
class DetachedJob:
    folder: Path
    log_file: Path | None  # with none, it writes to our own output

    def start(self, job: dict[str, Any], *, turn: Path, cwd: Path | None = None) -> None:
        """Jobs with the same `turn` file run one at a time. The process holds a lock for as long as it lives."""
        for name in ("progress.json", "result.json"):
            (self.folder / name).unlink(missing_ok=True)
        atomic_write(self.folder / "job.json", json.dumps(job).encode())
        with (
            (self.folder / "pid").open("w") as lock,
            self.log_file.open("ab") if self.log_file else contextlib.nullcontext() as output,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lorapod.worker", str(self.folder), str(turn), str(lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                cwd=cwd,
                start_new_session=True,
            )
            write_pid(lock.fileno(), process.pid)
        threading.Thread(target=process.wait, daemon=True).start()

    def is_alive(self) -> bool:
        with locked(self.folder / "pid", shared=True, wait=False) as free:
            return not free

    def signal(self, number: signal.Signals) -> None:
        """SIGTERM makes it save and end."""
        with contextlib.suppress(ProcessLookupError, ValueError):
            if self.is_alive():
                os.kill(int((self.folder / "pid").read_text()), number)

    def progress(self) -> dict[str, Any] | None:
        return self._read("progress.json")

    def result(self) -> dict[str, Any] | None:
        return self._read("result.json")

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return None


def write_pid(lock: int, pid: int) -> None:
    """Write the PID to the lock file. Parent and child both call this, in case one of them is killed."""
    os.pwrite(lock, str(pid).encode(), 0)
