"""A job's saves as a grid of previews with their scores, from which the user chooses one."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from lorapod.client import Job
from lorapod.client.save_overview import SaveOverview
from lorapod.console.demo import is_demo
from lorapod.console.job_copy import file_url
from lorapod.console.job_saves import current_saves, known_saves
from lorapod.console.lora_uploads import keep_loras
from lorapod.console.pages import publish
from lorapod.console.render import Update, html, page
from lorapod.console.state import State, TabId
from lorapod.core.redact import Redactor
from lorapod.core.units import format_bytes
from lorapod.formats.scores import COPY, HIGH_DRIFT
from lorapod.models import MODELS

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


@router.post("/jobs/{job_id}/saves/{step}/start")
def start_from_save(job_id: str, step: int, state: State, tab: TabId) -> Update:
    """Make this tab's next job start from a save. It gets a copy, which stays if this job is resumed or deleted."""
    job = state.watchers.job(job_id)
    model = MODELS[job.status.model]
    copy = state.watchers.copy_of(job)
    known = [save for save in known_saves(state, job).saves if save.step == step and job.status.has_ended]
    found = [copy.find(lora.file) for save in known for lora in save.loras]
    paths = [path for path in found if path]
    with contextlib.closing(job), contextlib.ExitStack() as stack:
        if not (found and all(found)):
            (save,) = job.fetch_saves([step], copy.out)
            paths = [Path(lora["path"]) for lora in save["loras"]]
        files = [(path.name, stack.enter_context(path.open("rb"))) for path in paths]
        loras = keep_loras(state.folder / "loras", list(files), model)
    trigger_word = (job.request.get("params") or {}).get("trigger_word") or ""
    with state.drafts.editing(tab) as draft:
        draft.start_from(model.key, loras)
        draft.update({"trigger_word": draft.form.trigger_word or trigger_word})
    return Update(redirect="/settings")


def _grid_values(job: Job, overview: SaveOverview) -> dict[str, Any]:
    steps = {preview.step for preview in overview.previews}
    return {
        "job": job,
        "is_demo": is_demo(job),  # Its LoRA fits no real model.
        "overview": overview,
        "columns": max((len(overview.previews_at(step)) for step in steps), default=1),
        "starts_from_lora": bool((job.request.get("params") or {}).get("from_lora")),
        "url_of": functools.partial(file_url, job.id),
        "format_bytes": format_bytes,
        "wording": Redactor().wording,
        "limits": {"copying": COPY, "drift": HIGH_DRIFT},
    }
