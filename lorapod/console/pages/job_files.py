"""A job's files. One that is not on this computer is downloaded from the job's store first."""

import contextlib
import threading
import weakref
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from lorapod.console.job_copy import JobCopy, job_url
from lorapod.console.render import error_message, page
from lorapod.console.state import State
from lorapod.core.errors import JobError
from lorapod.formats.output_folder import is_preview

router = APIRouter()

_SANDBOX = "sandbox allow-downloads"  # A report from a store is not trusted, so it may run no script.
_CACHE_FOR_GOOD = "private, max-age=31536000, immutable"  # A preview's name holds the time when it was made.
_download_locks: weakref.WeakValueDictionary[Path, threading.Lock] = weakref.WeakValueDictionary()


@router.get("/jobs/{job_id}/files/{relative_path:path}")
def job_file(state: State, job_id: str, relative_path: str) -> Response:
    with contextlib.closing(state.watchers.job(job_id)) as job:
        copy = state.watchers.copy_of(job)
        try:
            path = copy.find(relative_path) or _download(copy, relative_path)
        except JobError as error:
            return _missing_page(job_id, relative_path, error_message(error))
    if path is None:
        return _missing_page(job_id, relative_path, "The job has no such file in its store either.")

    headers = {"Content-Security-Policy": _SANDBOX}
    if is_preview(path):
        headers["Cache-Control"] = _CACHE_FOR_GOOD
    return FileResponse(path, headers=headers, filename=path.name if path.suffix == ".safetensors" else None)


def _download(copy: JobCopy, relative_path: str) -> Path | None:
    """Download one file of a job at a time. A page asks for many previews at once, and the first brings them all."""
    with _download_locks.setdefault(copy.folder, threading.Lock()):
        if not copy.find(relative_path):
            copy.download(relative_path)
        return copy.find(relative_path)


def _missing_page(job_id: str, relative_path: str, cause: str) -> Response:
    name = PurePosixPath(relative_path).name
    return page("job/missing-file", status_code=HTTPStatus.NOT_FOUND, name=name, cause=cause, address=job_url(job_id))
