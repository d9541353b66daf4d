"""The files that a client uploads to a job's store, such as its dataset.

A copy of each stays in the job's folder on this computer. So they can leave the store once the finished job has been
fetched, and be sent again if it is trained further.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_path
from lorapod.formats.records import INPUT_PREFIX, RESUME_FOLDER
from lorapod.stores.retention import REMOVED_KEY, require_checkpoint_kept

_COPIES = "uploads"


def keep_copies(job_folder: JobFolder, files: Mapping[str, Path]) -> None:
    """Copy the uploaded files, by their keys, to the job's folder. One that does not fit there stays in the store."""
    for key, path in files.items():
        with contextlib.suppress(OSError), atomic_path(job_folder.path / _COPIES / key, durable=True) as partial:
            shutil.copyfile(path, partial)


def forget_copies(job_folder: JobFolder) -> None:
    """Delete the copies. The uploads then stay in the store until the job is deleted."""
    shutil.rmtree(job_folder.path / _COPIES, ignore_errors=True)


def remove_from_store(store: JobStore, job_folder: JobFolder, home: Path) -> None:
    """Delete the uploads of a job that has been fetched, unless another job of its name is about to read them."""
    keys = list(_copies(job_folder))
    record = job_folder.read()
    if not (keys and record.is_fetched):
        return
    if any(_has_same_folder(record, other) and not other.has_ended for _, other in JobHistory(home).named(record.name)):
        return
    with contextlib.suppress(JobError):  # the LoRA has arrived, and the next fetch tries again
        store.put({}, keys)


def prepare_to_resume(store: JobStore, job_folder: JobFolder) -> None:
    """Raise if a worker would refuse the job for the state of its store. Otherwise upload what the store lacks."""
    record = job_folder.read()
    if record.where == "local" or not record.has_ended:
        return
    params = job_folder.read_requests().sent.get("params", {})
    if store.location.kind == "hf" and store.read(REMOVED_KEY):
        require_checkpoint_kept(store.keys(RESUME_FOLDER), f"{store.location}/{record.name}")
    store.require_private(allow_public=params.get("allow_public_store"))
    copies = _copies(job_folder)
    if not copies:
        return
    stored_keys = store.keys(f"{INPUT_PREFIX}*")
    missing = {key: path for key, path in copies.items() if key not in stored_keys}
    if missing:
        store.put(missing)


def keys_in(request: Any) -> list[str]:
    """Return the keys of the uploads that a worker's request names."""
    return re.findall(rf'"store://({INPUT_PREFIX}[\w.-]+)"', json.dumps(request))


def _copies(job_folder: JobFolder) -> dict[str, Path]:
    folder = job_folder.path / _COPIES
    return {path.relative_to(folder).as_posix(): path for path in folder.glob(f"{INPUT_PREFIX}*")}


def _has_same_folder(one: JobRecord, other: JobRecord) -> bool:
    return (one.name, one.store.url) == (other.name, other.store.url)
