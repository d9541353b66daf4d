"""A job's page while it runs and after it has ended, and the bar on every page for the jobs that are running."""

import contextlib

from fastapi import APIRouter, Response
from markupsafe import Markup

from lorapod.client.display import activity, describe_cost
from lorapod.console.job_commands import CommandKind
from lorapod.console.job_copy import job_url
from lorapod.console.job_view import badge, describe_position, job_fragments
from lorapod.console.job_watcher import JobWatcher
from lorapod.console.pages.job_resume import resume_heading
from lorapod.console.render import Update, html, page
from lorapod.console.state import ConsoleState, State
from lorapod.core.errors import JobError
from lorapod.core.units import format_usd

router = APIRouter()

_MAX_BARS = 4


@router.get("/jobs/{job_id}")
def job_page(state: State, job_id: str) -> Response:
    watcher = state.watchers.of(job_id)
    parts = {element_id: Markup(text) for element_id, text in _fragments(watcher).items()}
    return page("job/page", job=watcher.job, status=watcher.status, address=job_url(job_id), parts=parts)


@router.get("/jobs/{job_id}/state")
def job_state(state: State, job_id: str) -> Update:
    return Update(reload=True) if _is_gone(state, job_id) else Update(fragments=_fragments(state.watchers.of(job_id)))


@router.get("/jobs/{job_id}/badge")
def job_badge(state: State, job_id: str) -> Update:
    if _is_gone(state, job_id):
        return Update(reload=True)
    return Update(fragments={"job-badge": badge(state.watchers.of(job_id, with_files=False).status)})


@router.post("/jobs/{job_id}/commands/{kind}")
def give_command(state: State, job_id: str, kind: CommandKind) -> Update:
    watcher = state.watchers.of(job_id)
    watcher.commands.give(kind, watcher.status)
    return Update(fragments=_fragments(watcher))


@router.get("/running")
def running_jobs(state: State, without: str = "") -> Update:
    """List the jobs that run or bill, with the rented GPUs first. Only those that are shown get a watcher."""
    statuses = []
    for job in state.watchers.active_jobs():
        with contextlib.suppress(JobError):  # It may have been deleted meanwhile.
            if job.id != without:
                statuses.append(job.status)
    statuses.sort(key=lambda status: (status.has_ended, status.where == "local", -status.created))

    bars = []
    for known in statuses[:_MAX_BARS]:
        with contextlib.suppress(JobError):
            bars.append(_bar(state.watchers.of(known.job_id, with_files=False)))
    return Update(fragments={"running": html("job/running", bars=bars, more=len(statuses[_MAX_BARS:])).strip()})


def _is_gone(state: ConsoleState, job_id: str) -> bool:
    """Tell whether the job has been deleted. Its open pages then reload, so that they do not show it as running."""
    try:
        state.watchers.job(job_id)
    except JobError:
        return True
    return False


def _fragments(watcher: JobWatcher) -> dict[str, str]:
    fragments = job_fragments(watcher) | {"resume-heading": resume_heading(watcher)}
    return {element_id: text.strip() for element_id, text in fragments.items()}


def _bar(watcher: JobWatcher) -> dict[str, object]:
    status = watcher.status
    texts = [describe_position(status), describe_cost(status)]
    if status.restarted_pods:
        texts = ["Its pod is running, and is billed"]
    elif status.has_ended and status.kept_pods:
        texts = ["Its pod is kept", f"{format_usd(status.kept_usd_per_day)} a day" if status.kept_usd_per_day else None]
    if watcher.error:
        texts.append("may be out of date")
    return {
        "status": status,
        "address": job_url(status.job_id),
        "activity": activity(status),
        "texts": [text for text in texts if text],
    }
