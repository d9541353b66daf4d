"""One job outside RunPod's queue, as a process of its own: on this computer, or on a pod.

It meets whoever started it in a folder, so either may outlive the other.
"""

import asyncio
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

from lorapod import log
from lorapod.files import locked, write_whole


@dataclass(frozen=True)
class Runner:
    folder: Path
    log_file: Path | None  # with none, it writes to our own output

    def start(self, job: dict[str, Any], *, turn: Path, cwd: Path | None = None) -> None:
        """Jobs with the same `turn` file run one at a time. The process holds a lock for as long as it lives."""
        for name in ("progress.json", "result.json"):
            (self.folder / name).unlink(missing_ok=True)
        write_whole(self.folder / "job.json", json.dumps(job).encode())
        with (
            (self.folder / "pid").open("w") as lock,
            self.log_file.open("ab") if self.log_file else contextlib.nullcontext() as output,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lorapod.runner", str(self.folder), str(turn), str(lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                cwd=cwd,
                start_new_session=True,
            )
            _sign(lock.fileno(), process.pid)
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


def _sign(lock: int, pid: int) -> None:
    """Both processes do, as either may be killed first."""
    os.pwrite(lock, str(pid).encode(), 0)


def _run(folder: Path, turn: Path, lock: int) -> None:
    from lorapod import actions
    from lorapod.worker.dispatch import Worker

    def on_progress(progress: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            write_whole(folder / "progress.json", json.dumps(progress).encode())

    _sign(lock, os.getpid())
    os.set_inheritable(lock, False)
    log.configure()
    job = json.loads((folder / "job.json").read_bytes())
    with locked(turn):
        result = asyncio.run(Worker({"train": actions.train}).handle(job, on_progress))
        result.pop("refresh_worker", None)
        write_whole(folder / "result.json", json.dumps(result).encode())


if __name__ == "__main__":
    _run(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
