"""Watches a job's pod after its client has been killed or has left, for as long as this computer is on.

A pod whose image never starts cannot remove itself. This process only ever ends spending: it starts no pod.
"""

import contextlib
import sys
import time
from pathlib import Path

from lorapod.client.job import Job
from lorapod.client.job_records import JobFolder
from lorapod.client.services import Services
from lorapod.core.errors import JobError

_POLLS = 5  # that someone else's look may be old


def _watch(entry: JobFolder) -> None:
    services = Services(entry.folder.parents[1])
    with contextlib.suppress(JobError):  # the job has been forgotten
        job, token = Job(services, entry), entry.read().runs[-1].token
        while (run := (record := entry.read()).open_run) and run.token == token:
            if time.time() - max(record.looked, run.sent) > _POLLS * services.poll_seconds:
                job.refresh()
            time.sleep(_POLLS * services.poll_seconds)


if __name__ == "__main__":
    _watch(JobFolder(Path(sys.argv[1])))
