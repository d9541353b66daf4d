"""A job's saves as a grid of previews with their scores, from which the user chooses one."""

import functools
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from lorapod.client import Job
from lorapod.client.save_overview import SaveOverview
from lorapod.console.job_copy import file_url
from lorapod.console.job_saves import current_saves, known_saves
from lorapod.console.pages import publish
from lorapod.console.render import Update, html, page
from lorapod.console.state import State
from lorapod.core.units import format_bytes
from lorapod.formats.scores import COPY, HIGH_DRIFT

router = APIRouter()
router.include_router(publish.router)

_LOCAL_SECONDS = 2
_REMOTE_SECONDS = 15


@router.get("/jobs/{job_id}/saves")
def saves_page(job_id: str, state: State) -> HTMLResponse:
    job = state.watchers.of(job_id).job
    return page("saves/page", **_grid_values(job, known_saves(state, job)))


@router.get("/jobs/{job_id}/saves/grid")
def saves_grid(job_id: str, state: State) -> Update:
    job = state.watchers.job(job_id)
    status = job.status  # It is read first, so that a job's last save is not missed.
    overview, trouble = current_saves(state, job)
    seconds = _LOCAL_SECONDS if status.where == "local" and not trouble else _REMOTE_SECONDS
    note = html("saves/note", job=job, status=status, overview=overview, trouble=trouble, seconds=seconds)
    if trouble and not (status.has_ended and overview.saves):  # The page may show more than is known without the store.
        return Update(fragments={"saves-note": note})
    return Update(fragments={"saves-note": note, "saves": html("saves/grid", **_grid_values(job, overview))})


def _grid_values(job: Job, overview: SaveOverview) -> dict[str, Any]:
    steps = {preview.step for preview in overview.previews}
    return {
        "job": job,
        "overview": overview,
        "columns": max((len(overview.previews_at(step)) for step in steps), default=1),
        "starts_from_lora": bool((job.request.get("params") or {}).get("from_lora")),
        "url_of": functools.partial(file_url, job.id),
        "format_bytes": format_bytes,
        "limits": {"copying": COPY, "drift": HIGH_DRIFT},
    }
