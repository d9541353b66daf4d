"""A background process that watches a job's pod after the client has exited, for as long as this computer is on.

It is needed because a pod whose image never starts cannot remove itself. The guard only ends spending: it never
starts a pod. `Services.start_pod_guard` runs it, with the job's folder as its argument.
"""

import contextlib
import sys
from pathlib import Path

from lorapod.client.job import Job
from lorapod.client.job_records import JobFolder
from lorapod.client.services import Services
from lorapod.core.errors import JobError

_POLLS_PER_CHECK = 5  # The guard steps in when no other process has polled the job for this many poll intervals.


def guard_pod(services: Services, job_folder: JobFolder) -> None:
    """Refresh the job whenever no other process does, until its latest run has ended."""
    clock = services.clock
    interval = _POLLS_PER_CHECK * services.poll_seconds
    with contextlib.suppress(JobError):  # The user has removed the job's folder.
        job = Job(services, job_folder)
        token = job_folder.read().runs[-1].token
        while True:
            record = job_folder.read()
            run = record.open_run
            if run is None or run.token != token:  # A later run has a guard of its own.
                return
            if clock.now() - max(record.looked, run.sent) > interval:
                job.refresh()
            clock.sleep(interval)


def main() -> None:
    job_folder = JobFolder(Path(sys.argv[1]))
    home = job_folder.path.parents[1]
    guard_pod(Services(home), job_folder)


if __name__ == "__main__":
    main()
