"""`python -m lorapod.worker`: run one job outside RunPod's queue. `DetachedJob` starts this process."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from lorapod.core import log
from lorapod.core.files import atomic_write, locked
from lorapod.process.detached import write_pid
from lorapod.worker import actions
from lorapod.worker.dispatch import Worker


def _run(folder: Path, turn: Path, lock: int) -> None:
    def on_progress(progress: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            atomic_write(folder / "progress.json", json.dumps(progress).encode())

    write_pid(lock, os.getpid())
    os.set_inheritable(lock, False)
    log.configure()
    job = json.loads((folder / "job.json").read_bytes())
    with locked(turn):
        result = asyncio.run(Worker({"train": actions.train}).handle(job, on_progress))
        result.pop("refresh_worker", None)
        atomic_write(folder / "result.json", json.dumps(result).encode())


if __name__ == "__main__":
    _run(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
