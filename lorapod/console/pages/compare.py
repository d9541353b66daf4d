"""Two jobs side by side: their previews, scores, cost and time, and the settings that differ."""

import functools
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from lorapod.client import Job, Status, display
from lorapod.client.save_overview import SaveOverview
from lorapod.console.job_copy import file_url
from lorapod.console.job_saves import current_saves, known_saves
from lorapod.console.render import Update, html, page
from lorapod.console.setting_differences import differences
from lorapod.console.state import State
from lorapod.core.redact import Redactor
from lorapod.core.units import format_duration
from lorapod.formats.records import Save, StoredPreview
from lorapod.formats.scores import COPY, HIGH_DRIFT

router = APIRouter(prefix="/compare")

_JobIds = Annotated[list[str], Query(alias="job", default_factory=list)]
_LOCAL_SECONDS = 3
_REMOTE_SECONDS = 15


@dataclass(frozen=True)
class _Side:
    job: Job
    status: Status
    overview: SaveOverview
    trouble: str | None = None

    @functools.cached_property
    def save(self) -> Save | None:
        """The save to show: the best one, or if that has no preview the newest that has."""
        best = self.overview.best_save
        candidates = [best, *reversed(self.overview.saves)] if best else []
        return next((save for save in candidates if self.overview.previews_at(save.step)), best)

    @property
    def previews(self) -> list[StoredPreview]:
        return self.overview.previews_at(self.save.step) if self.save else []

    @property
    def time(self) -> str:
        seconds = ((self.status.result or {}).get("cost") or {}).get("total_seconds")
        return format_duration(seconds) if seconds else "Not known"

    @property
    def cost(self) -> str:
        return display.describe_cost(self.status) or ("Free" if self.status.where == "local" else "Not known")


@router.get("")
def compare_page(state: State, job_ids: _JobIds) -> HTMLResponse:
    all_jobs = state.client().jobs()[::-1]
    by_id = {job.id: job for job in all_jobs}
    chosen = [by_id[job_id] for job_id in dict.fromkeys(job_ids) if job_id in by_id][:2]
    comparison = ""
    if len(chosen) == 2:
        comparison = _comparison([_Side(job, job.status, known_saves(state, job)) for job in chosen], is_read=False)
    return page(
        "compare/page",
        all_jobs=all_jobs,
        selected=[*chosen, *(job for job in all_jobs if job not in chosen)][:2],
        comparison=comparison,
        has_unknown_job=not set(job_ids) <= by_id.keys(),
        has_same_job_twice=len(chosen) < 2 and len(set(job_ids)) < len(job_ids),
    )


@router.get("/update")
def compare_update(
    state: State, job_ids: Annotated[list[str], Query(alias="job", min_length=2, max_length=2)]
) -> Update:
    jobs = [state.watchers.job(job_id) for job_id in job_ids]
    sides = [_Side(job, job.status, *current_saves(state, job)) for job in jobs]
    return Update(fragments={"comparison": _comparison(sides, is_read=True)})


def _comparison(sides: list[_Side], *, is_read: bool) -> str:
    """Render both jobs. Unless their stores have been read and both have ended, the page asks again."""
    is_final = is_read and all(side.status.has_ended and not side.trouble for side in sides)
    is_local = all(side.status.where == "local" and not side.trouble for side in sides)
    prompts = [[preview.prompt for preview in side.previews] for side in sides]
    shared = [prompt for prompt in prompts[0] if prompt in prompts[1]]
    return html(
        "compare/sides",
        sides=sides,
        prompts=list(dict.fromkeys([*shared, *prompts[0], *prompts[1]])),
        differences=differences([(side.job.request, side.status) for side in sides]),
        update_url=None if is_final else "/compare/update?" + urlencode([("job", side.job.id) for side in sides]),
        seconds=_LOCAL_SECONDS if is_local else _REMOTE_SECONDS,
        file_url=file_url,
        wording=Redactor().wording,
        limits={"copying": COPY, "drift": HIGH_DRIFT},
    )
