"""How long this computer keeps the copy of a dataset that it has sent.

A job that has not finished needs it for its next run, unless that can take it from the store. Otherwise it is kept only
beside the user's own photos. So an app is left with no copy.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lorapod.client import uploads
from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.upload.request import is_remote_source
from lorapod.core.errors import JobError
from lorapod.core.validation import as_list
from lorapod.formats.records import INPUT_PREFIX
from lorapod.formats.submission import inline_key

_INLINE = "dataset_files"


@contextlib.contextmanager
def forgetting_on_error() -> Iterator[None]:
    """Keep an error's traceback from holding a draft or an offer, whose temporary folder has a copy of the dataset."""
    try:
        yield
    except JobError as error:
        traceback.clear_frames(error.__traceback__)
        raise


def forget_if_not_needed(job_folder: JobFolder, store: Callable[[], JobStore]) -> None:
    """Do what `forget_unless_at_hand` does, for an endpoint's job that has ended or has its dataset in the store.

    Another server may take the job to its end and delete it, and this one would never learn of that.
    """
    with contextlib.suppress(JobError):
        record = job_folder.read()
        if record.is_shared:
            forget_unless_at_hand(job_folder, record, if_stored_in=None if record.has_ended else store)


def forget_unless_at_hand(
    job_folder: JobFolder, record: JobRecord, *, if_stored_in: Callable[[], JobStore] | None = None
) -> None:
    """Delete a job's copies of its dataset, unless the original is still on this computer.

    For a job that may need another run, `if_stored_in` opens the store that must have the dataset.
    """
    with contextlib.suppress(JobError, OSError):  # The job is not affected, and `delete` removes them too.
        requests = job_folder.read_requests()
        if _has_original(requests.asked.get("params") or {}, Path(record.cwd)):
            return
        needed = set(uploads.keys_in(requests.sent))
        if (requests.sent.get("params") or {}).get(_INLINE):
            needed.add(inline_key(record.digest))
        if if_stored_in and needed and not needed <= set(if_stored_in().keys(f"{INPUT_PREFIX}*")):
            return
        uploads.forget_copies(job_folder)
        for run in record.runs:
            (job_folder.path / run.token / "job.json").unlink(missing_ok=True)  # the request of a local run
        with_photos = [each for each in (requests.asked, requests.sent) if (each.get("params") or {}).get(_INLINE)]
        for request in with_photos:
            request["params"][_INLINE] = {}
        if with_photos and record.has_inline_dataset:  # A later run takes them from the store, while it has them.
            requests.sent["params"].pop(_INLINE, None)
        if with_photos:
            job_folder.write_requests(requests)


def require_kept(job_folder: JobFolder) -> None:
    """Raise if the job's request has lost its photos."""
    if job_folder.read_requests().sent.get("params", {}).get(_INLINE) == {}:
        raise JobError(
            "invalid_request",
            "The job's photos were not kept after it had finished. To train it further, send its request again with "
            "the same name and photos, and more steps.",
        )


def _has_original(params: dict[str, Any], cwd: Path) -> bool:
    if params.get(_INLINE):
        return False
    entries = as_list(params.get("datasets") or []) + as_list((params.get("config") or {}).get("datasets") or [])
    sources = [params.get("dataset_path")]
    sources += [each.get("path") or each.get("folder_path") if isinstance(each, dict) else each for each in entries]
    paths = [source for source in sources if isinstance(source, str) and not is_remote_source(source)]
    return all(os.path.lexists(cwd / os.path.expanduser(path)) for path in paths)  # noqa: PTH111 (never raises)
