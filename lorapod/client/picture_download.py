"""The download of a `generate` request's pictures, which are checked against their checksums."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from lorapod.client.download import has_checksum, writing_to
from lorapod.client.job_folders import JobFolder
from lorapod.client.job_records import JobRecord
from lorapod.client.job_store import JobStore
from lorapod.client.services import Services
from lorapod.client.stored_pictures import StoredPictures, remove_uploads
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.results import Result, error_from, without_urls
from lorapod.formats.records import RESULT_KEY

LOCAL_STORE = ".store"  # in the request's output folder: where a worker on this computer writes


class _StoredFile(BaseModel):
    """A result comes from a remote source, and its keys decide where files go."""

    file: Annotated[str, Field(pattern=r"^(generated/)?[0-9a-f-]+/[A-Za-z0-9][A-Za-z0-9._+-]*\.(png|mp4|jpg)$")]
    sha256: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.file).name


def fetch_pictures(services: Services, job_folder: JobFolder, folder: Path) -> Result:
    """Download the pictures that are done, and return the result or the failure with their local paths."""
    record = job_folder.read()
    with contextlib.closing(StoredPictures(services, job_folder, record)) as stored, writing_to(folder):
        result = _newest_result(record, stored)
        entries = [*result["images"], *filter(None, [result["sheet"]])]
        files = _validated(entries)
        _download(stored.store, files, folder, Path(record.out, record.name))
        located = [entry | {"path": str(folder / file.name)} for entry, file in zip(entries, files, strict=True)]
        sheet = located.pop() if result["sheet"] else None
        result |= {"images": located, "sheet": sheet, "folder": str(folder)}
        if located:
            atomic_write(folder / RESULT_KEY, json.dumps(without_urls(result), indent=1).encode())
    if record.has_ended:
        _tidy_up(services, job_folder, record, folder, result)
    return result


def error_of(result: Result) -> JobError:
    """Return the error of a request that has failed."""
    error = error_from(result)
    if result["images"]:
        return error.followed_by(f"The pictures that are done were downloaded to {result['folder']}.")
    return error


def _newest_result(record: JobRecord, stored: StoredPictures) -> Result:
    """Return the recorded result. If it has no pictures, a worker that was lost or cancelled may have stored some."""
    result = record.result or {"status": "success", "finished": False}
    if not result.get("images"):
        try:
            late_result = stored.result() or {}
            found = {"images": late_result.get("images") or stored.images(), "sheet": late_result.get("sheet")}
            result = late_result if late_result.get("finished") else result | found
        except JobError as error:
            if result["status"] != "error":
                raise
            result = result | {"warnings": [str(error)]}  # The store's error must not hide the request's.
    if PurePath(record.store.url).name == LOCAL_STORE:
        result = result | {"store": None}
    return {"images": [], "sheet": None, "warnings": []} | result


def _validated(entries: list[Any]) -> list[_StoredFile]:
    try:
        return [_StoredFile.model_validate(entry) for entry in entries]
    except ValidationError:
        raise JobError("store", "Nothing was downloaded, because the result has an invalid file path.") from None


def _download(store: JobStore, files: list[_StoredFile], folder: Path, usual_folder: Path) -> None:
    """Put each file into the folder. One that is there already stays, as the user may have edited it."""
    missing = [file for file in files if not (folder / file.name).exists()]
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        for file in missing:
            if has_checksum(usual_folder / file.name, file.sha256):
                shutil.copyfile(usual_folder / file.name, scratch / file.name)
        for _ in range(2):  # A file that arrives damaged gets a second try.
            wanted = [file for file in missing if not has_checksum(scratch / file.name, file.sha256)]
            store.get({file.file: scratch / file.name for file in wanted})
        damaged = [file for file in missing if not has_checksum(scratch / file.name, file.sha256)]
        for file in missing:
            if file not in damaged:
                (scratch / file.name).replace(folder / file.name)
    if damaged:
        raise JobError("store", f"{damaged[0].file} in {store.location} is missing, or does not match its checksum.")


def _tidy_up(services: Services, job_folder: JobFolder, record: JobRecord, folder: Path, result: Result) -> None:
    """Remove what an ended request no longer needs, and note that it has been fetched."""
    if folder == Path(record.out, record.name):
        shutil.rmtree(folder / LOCAL_STORE, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()  # if there are no pictures
    are_uploads_gone = remove_uploads(services, record.store, record.uploads)
    with job_folder.editing(services.clock) as edit:
        edit.record.is_fetched = are_uploads_gone
        edit.record.looked = services.clock.now()
        if are_uploads_gone:
            edit.record.uploads = []
        if result["images"] and edit.record.result:
            edit.record.result |= {"images": result["images"], "sheet": result["sheet"]}
