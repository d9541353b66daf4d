"""An index of a home's jobs, so that a search by anything but a name need not read thousands of records.

It only saves time. It is checked against the folders on each use, and may be deleted or left unwritten.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from lorapod.client.job_records import JobRecord
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write

_FILE = ".index.json"
_MAX_UNSAVED = 10  # Reading this many records costs less than writing the index.


class IndexEntry(NamedTuple):
    created: float
    digest: str
    run_ids: list[str]
    version: tuple[int, int]  # the time and size of the record that it was made from


_FORMAT = TypeAdapter(dict[str, tuple[float, str, list[str], tuple[int, int]]])


def read_index(
    jobs_folder: Path, job_ids: list[str], record_file: str, read: Callable[[str], JobRecord], *, with_runs: bool
) -> dict[str, IndexEntry]:
    """Return the entry of each job that `read` can read. Only `with_runs` are the `run_ids` sure to be current."""
    saved = {}
    with contextlib.suppress(OSError, ValueError):
        saved = _FORMAT.validate_json((jobs_folder / _FILE).read_bytes())

    def version_of(job_id: str) -> tuple[int, int]:
        status = os.stat(f"{jobs_folder}/{job_id}/{record_file}")  # noqa: PTH116 (a Path takes three times as long)
        return status.st_mtime_ns, status.st_size

    entries = {}
    unsaved = 0
    for job_id in job_ids:
        try:
            if job_id in saved and (not with_runs or saved[job_id][-1] == version_of(job_id)):
                entries[job_id] = IndexEntry._make(saved[job_id])
                continue
            version = version_of(job_id)
            record = read(job_id)
        except (OSError, JobError):
            continue
        entries[job_id] = IndexEntry(record.created, record.digest, [run.id for run in record.runs if run.id], version)
        unsaved += 1

    if unsaved > _MAX_UNSAVED or saved.keys() - entries.keys():  # A deleted job's name does not stay.
        with contextlib.suppress(OSError):
            atomic_write(jobs_folder / _FILE, _FORMAT.dump_json(dict(entries)))
    return entries
