"""Adding files to the dataset, and showing small copies of them."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Path, Query, Request, UploadFile
from fastapi.responses import FileResponse
from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect

from lorapod.console.dataset.record import FILE_KEY, FIRST_CONCEPT
from lorapod.console.dataset.report import FileFate, UploadReport
from lorapod.console.pages.data import DatasetUpdate
from lorapod.console.render import Update, html
from lorapod.console.state import State, TabId
from lorapod.core.errors import JobError
from lorapod.core.units import format_count
from lorapod.data.media import images
from lorapod.data.walk import plain_name

router = APIRouter(prefix="/data")

_UploadId = Annotated[str, Path(pattern=r"^[0-9-]{1,64}$")]
_FileKey = Annotated[str, Path(pattern=FILE_KEY)]
_Role = Annotated[Literal["picture", "before", "mask"], Form()]
_Concept = Annotated[str, Form()]
_CACHED_FOR_GOOD = {"Cache-Control": "private, max-age=31536000, immutable"}  # A key is the hash of its file.


@router.post("/uploads/{upload_id}/{number}")
async def receive_file(state: State, request: Request, upload_id: _UploadId, number: int) -> Update:
    with contextlib.suppress(ClientDisconnect):
        await state.dataset.incoming(upload_id).receive(number, request.stream())
    return Update()


@router.post("/uploads/{upload_id}")
def add_files(
    state: State,
    tab: TabId,
    upload_id: _UploadId,
    listing: UploadFile,
    role: _Role = "picture",
    concept: _Concept = FIRST_CONCEPT,
) -> DatasetUpdate:
    """Add the files that have been received.

    `listing` is a JSON list of their relative paths, in the order of their numbers. A form's field could not hold it.
    """
    names = TypeAdapter(list[str]).validate_json(listing.file.read())
    for_edit = state.drafts.of(tab).kind == "edit"
    with contextlib.closing(state.dataset.incoming(upload_id)) as upload:
        missing = upload.missing(names)
        report = state.dataset.add_files(upload.files(names), concept, role, for_edit=for_edit)
    for name in missing:
        report.say(plain_name(name), FileFate.LEFT_OUT, "the file did not arrive. Add it again")
    return report_update(report)


@router.post("/link")
def add_link(
    state: State, tab: TabId, link: Annotated[str, Form()] = "", concept: _Concept = FIRST_CONCEPT
) -> DatasetUpdate:
    return report_update(state.dataset.add_link(link, concept, for_edit=state.drafts.of(tab).kind == "edit"))


@router.get("/files/{key}/still")
def still(state: State, key: _FileKey, frame: Annotated[int | None, Query(ge=0)] = None) -> FileResponse:
    with _reading():
        path = state.dataset.thumbnails.still(state.dataset.files.folder / key, frame)
    return FileResponse(path, headers=_CACHED_FOR_GOOD)


@router.get("/files/{key}/clip")
def clip(
    state: State,
    key: _FileKey,
    frames: Annotated[str, Query(pattern=r"^[0-9]+(,[0-9]+)*$")],
    fps: Annotated[float, Query(gt=0, le=1000)],
) -> FileResponse:
    indices = sorted(map(int, frames.split(",")))
    with _reading():
        path = state.dataset.thumbnails.clip(state.dataset.files.folder / key, indices, fps)
    return FileResponse(path, headers=_CACHED_FOR_GOOD)


def report_update(report: UploadReport) -> DatasetUpdate:
    added = len(report.having(FileFate.ADDED))
    return DatasetUpdate(
        fragments={"report": html("data/report", report=report, fates=FileFate)},
        changed=f"Added {format_count(added, 'file')}." if added else "Changed the dataset.",
        undo=report.undo,
    )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (*images.ERRORS, StopIteration):
        raise JobError("dataset", "This file cannot be shown. Reload the page.") from None
