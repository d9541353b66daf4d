"""A background process that watches remote jobs after the client has exited, for as long as this computer is on.

It is needed because a pod whose image never starts cannot remove itself, and a worker that hangs does not stop at its
cap. The guard only ends spending: it never starts anything. `guard_process.py` starts it with its first job's folder,
and sends it later ones.
"""

import contextlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from lorapod.client.job import Job
from lorapod.client.job_folders import JobFolder
from lorapod.client.services import Services
from lorapod.core.errors import JobError
from lorapod.process.standard_streams import take_stdin, take_stdout

_POLLS_PER_CHECK = 5  # The guard steps in when no other process has polled the job for this many poll intervals.
_LONGEST_PAUSE_SECONDS = 15
_STORE_DELAY_SECONDS = 300  # A store that hangs can hold up one poll for this long.
_LISTEN_SECONDS = 0.5


def guard_job(services: Services, job_folder: JobFolder) -> None:
    """Refresh the job whenever no other process does, until its latest run has ended and no pod of it is running."""
    clock = services.clock
    interval = min(_POLLS_PER_CHECK * services.poll_seconds, _LONGEST_PAUSE_SECONDS)
    with contextlib.suppress(JobError):  # The user has removed the job's folder.
        job = Job(services, job_folder)
        first_run = job_folder.read().open_run
        token = first_run.token if first_run else None
        while True:
            record = job_folder.read()
            run = record.open_run
            now = clock.now()
            if run and run.token == token:  # A later run has a guard of its own.
                seconds_to_cap = record.seconds_to_cap(run.usd_per_hour, now)
                is_near_cap = bool(run.id and (run.order or run.ready)) and seconds_to_cap < _STORE_DELAY_SECONDS
                is_billing = is_near_cap and job.enforce_limits()
                if not is_billing and now - max(record.looked, run.sent) > interval:
                    job.refresh()
            elif any(kept.restarted for kept in record.kept_runs):
                job.refresh()
            else:
                return
            clock.sleep(interval)


def guard_jobs(first_folder: Path, requests: int, replies: int, guard: Callable[[Path], None]) -> None:
    """Guard each job in a thread of its own, and take more from the client, until all of them have ended.

    `requests` and `replies` are the descriptors of the pipes from and to the client.
    """
    threads: list[threading.Thread] = []
    new_folders: queue.SimpleQueue[Path] = queue.SimpleQueue()

    def start(job_folder: Path) -> None:
        threads.append(threading.Thread(target=guard, args=[job_folder]))
        threads[-1].start()

    def listen() -> None:
        with os.fdopen(requests, "rb", buffering=0) as lines:
            for line in lines:
                new_folders.put(Path(json.loads(line)))

    start(first_folder)
    threading.Thread(target=listen, daemon=True).start()
    # If the client exits, the jobs are still guarded. If its job is not confirmed, it starts another guard.
    while threads:
        with contextlib.suppress(queue.Empty, OSError):
            start(new_folders.get(timeout=_LISTEN_SECONDS))
            os.write(replies, b"guarded\n")
        threads[:] = [thread for thread in threads if thread.is_alive()]


def main() -> None:
    first_folder = Path(sys.argv[1])
    services = Services(first_folder.parents[1])
    guard_jobs(first_folder, take_stdin(), take_stdout(), lambda folder: guard_job(services, JobFolder(folder)))


if __name__ == "__main__":
    main()
