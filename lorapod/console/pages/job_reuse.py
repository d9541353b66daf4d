"""The page that makes an earlier job the start of a new one. It first says what that changes."""

from typing import Annotated

from fastapi import APIRouter, Form
from fastapi.responses import HTMLResponse

from lorapod.client import Job
from lorapod.client.recorded_jobs import working_folder_of
from lorapod.console.dataset.report import FileFate
from lorapod.console.demo import is_demo
from lorapod.console.draft import Draft
from lorapod.console.job_copy import job_url
from lorapod.console.pages.data import DatasetUpdate
from lorapod.console.render import Update, html, page
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.core.errors import JobError
from lorapod.core.units import format_count
from lorapod.models import MODELS

router = APIRouter(prefix="/jobs/{job_id}/reuse")


def can_be_reused(job: Job) -> bool:
    """The demo's model is a toy, and the request of a pod that another computer started is not known here."""
    return job.action == "train" and bool(job.request) and job.status.model in MODELS and not is_demo(job)


@router.get("")
def reuse_page(state: State, job_id: str) -> HTMLResponse:
    return page("history/reuse", job=_reusable_job(state, job_id), address=job_url(job_id))


@router.get("/changes")
def show_changes(state: State, tab: TabId, job_id: str) -> Update:
    _, changes = Draft.from_job(_reusable_job(state, job_id), state.drafts.of(tab))
    count = len(state.dataset.record.items)
    files = format_count(count, "file") if count else None
    return Update(fragments={"changes": html("history/changes", changes=changes, files=files, address=job_url(job_id))})


@router.post("")
def reuse(state: State, tab: TabId, job_id: str, with_pictures: Annotated[bool, Form()] = False) -> DatasetUpdate:
    job = _reusable_job(state, job_id)
    update = _take_dataset(state, job) if with_pictures else DatasetUpdate(redirect="/settings")
    draft, _ = Draft.from_job(job, state.drafts.of(tab), has_pairs=with_pictures and state.dataset.has_pairs())
    state.drafts.replace(tab, draft)
    return update


def _reusable_job(state: ConsoleState, job_id: str) -> Job:
    job = state.watchers.job(job_id)
    if not can_be_reused(job):
        raise JobError("invalid_request", "No job can start from this one. Add your own pictures on the Data page.")
    return job


def _take_dataset(state: ConsoleState, job: Job) -> DatasetUpdate:
    """Put the job's pictures in place of the dataset, with the captions that were written for it."""
    params = job.request.get("params") or {}
    captions = None
    if params.get("caption") in ("missing", "all"):
        watcher = state.watchers.of(job.id)
        watcher.wait_for_files()
        captions = watcher.copy.captions_folder()
    report = state.dataset.replace_with(params, working_folder_of(state.client().services, job.id), captions)
    return DatasetUpdate(
        fragments={"report": html("data/report", report=report, fates=FileFate)},
        changed=f"Took the pictures of {job.name}.",
        undo=report.undo,
        redirect="/data",
    )
