"""The History page, which lists every training job that this computer knows, and deletes one."""

import contextlib
import math
import time
from dataclasses import dataclass

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from lorapod.client import Job, Status
from lorapod.client.display import describe_cost, describe_kept_pods
from lorapod.console.demo import is_demo
from lorapod.console.job_copy import file_url, job_url
from lorapod.console.job_view import badge, describe_position
from lorapod.console.pages.job_reuse import can_be_reused
from lorapod.console.render import Update, html, page
from lorapod.console.state import ConsoleState, State
from lorapod.core.errors import JobError
from lorapod.core.units import format_bytes
from lorapod.models import MODELS
from lorapod.run_state.fingerprint import digest

router = APIRouter(prefix="/history")

PAGE_SIZE = 24
_PLACES = {"local": "on this computer", "endpoint": "on an endpoint", "pod": "on a pod"}


@dataclass(frozen=True, kw_only=True)
class _Row:
    job: Job
    status: Status
    is_demo: bool
    can_be_reused: bool
    thumbnail: str | None


@router.get("")
def history_page(state: State, page_number: int = 1) -> HTMLResponse:
    return page("history/page", jobs=Markup(show_jobs(state, page_number).fragments["jobs"]))


@router.get("/jobs")
def show_jobs(state: State, page_number: int = 1, shown: str = "") -> Update:
    """Update each row's state. The list, which holds the user's ticks, is replaced only if its jobs have changed."""
    jobs = state.client().jobs()[::-1]
    page_count = max(1, math.ceil(len(jobs) / PAGE_SIZE))
    page_number = max(1, min(page_number, page_count))
    rows = []
    for job in jobs[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE]:
        with contextlib.suppress(JobError):  # It may be being deleted.
            rows.append(_row(state, job))
    state.history.request([row.job for row in rows if row.status.previews and not row.thumbnail])

    parts = {"history-trouble": html("history/trouble", trouble=state.history.trouble).strip()}
    for row in rows:
        number = row.job.id.partition("-")[0]
        parts[f"thumbnail-{number}"] = html("history/thumbnail", row=row)
        parts[f"state-{number}"] = html(
            "history/state",
            row=row,
            badge=Markup(badge(row.status)),
            facts=_facts(row),
            kept=describe_kept_pods(row.status),
        )
    listed = digest([page_count, [row.job.id for row in rows]])[:12]
    if listed == shown:
        return Update(fragments=parts)
    text = html(
        "history/jobs",
        rows=rows,
        parts={element_id: Markup(part) for element_id, part in parts.items()},
        job_url=job_url,
        listed=listed,
        page_number=page_number,
        page_count=page_count,
    )
    return Update(fragments={"jobs": text})


@router.post("/{job_id}/delete")
def delete_job(state: State, job_id: str, page_number: int = 1) -> Update:
    """Stop a job, and delete it from this computer and from its store."""
    job = state.watchers.job(job_id)
    with state.watchers.forgetting(job_id), state.history.paused():
        result = job.delete()
    state.remove_unused_snapshots()
    update = show_jobs(state, page_number)
    update.fragments["history-message"] = html("problems", problems=result["warnings"]).strip()
    update.notice = f"Deleted {job.name}, which freed {format_bytes(result['freed_bytes'])}."
    return update


def _row(state: ConsoleState, job: Job) -> _Row:
    status = job.status
    if not status.has_ended or status.kept_pods:
        status = state.watchers.of(job.id, with_files=False).status
    preview = min(status.previews, key=lambda preview: preview["file"].rpartition("_")[2], default=None)
    is_here = preview and state.watchers.copy_of(job).find(preview["file"])
    try:
        traits = {"is_demo": is_demo(job), "can_be_reused": can_be_reused(job)}
    except JobError:  # A job whose request is damaged must still be listed, so that it can be stopped or deleted.
        traits = {"is_demo": False, "can_be_reused": False}
    thumbnail = file_url(job.id, preview["file"]) if preview and is_here else None
    return _Row(job=job, status=status, thumbnail=thumbnail, **traits)


def _facts(row: _Row) -> list[str]:
    status = row.status
    model = MODELS[status.model].title if status.model in MODELS else status.model
    facts = [
        f"{'A toy model' if row.is_demo else model}, {_PLACES[status.where]}",
        describe_position(status),
        describe_cost(status),
        time.strftime("%b %d, %H:%M", time.localtime(status.created)),
    ]
    return [fact for fact in facts if fact]
