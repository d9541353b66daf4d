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
from lorapod.worker.hang_guard import exit_if_hung


def _run_job(folder: Path, queue_lock: Path, lock_descriptor: int) -> None:
    """Run the job in `folder/job.json`, and write its progress and its result beside that file.

    Jobs that share a `queue_lock` run one at a time. `lock_descriptor` is the inherited lock that shows that this
    process is alive.
    """

    def write_progress(progress: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            atomic_write(folder / "progress.json", json.dumps(progress).encode())

    write_pid(lock_descriptor, os.getpid())
    os.set_inheritable(lock_descriptor, False)
    log.configure()
    job = json.loads((folder / "job.json").read_bytes())
    with locked(queue_lock):
        worker = Worker({"train": actions.train, "generate": actions.generate, "caption": actions.caption})
        result = asyncio.run(exit_if_hung(worker.handle(job, write_progress)))
        worker.close()
        result.pop("refresh_worker", None)
        atomic_write(folder / "result.json", json.dumps(result).encode())


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
