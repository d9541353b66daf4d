"""The form on a job's page that resumes it or trains it further. Its button sends only what its quote has shown."""

import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Form

from lorapod.client import Job, Status
from lorapod.client.resume import saved_step
from lorapod.console.job_commands import ResumeLimits
from lorapod.console.job_watcher import JobWatcher
from lorapod.console.quote import quote_html
from lorapod.console.render import Update, error_message, html
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.typed_values import typed_number
from lorapod.core.units import format_usd

router = APIRouter()

_Field = Annotated[str, Form()]


def resume_heading(watcher: JobWatcher) -> str:
    """Render the form's heading. Its `data-end` tells the page's script when to show, empty and hide the form."""
    status = watcher.status
    waits_for_user = status.state == "paused" and not watcher.resumes_paused
    has_request = bool(watcher.job.request)  # A pod that another computer started has none.
    if status.action != "train" or not (status.has_ended or waits_for_user):
        return ""
    stopped_early = status.state == "finished" and (status.result or {}).get("stop_reason") == "early_stop"
    return html(
        "job/resume-heading", status=status, end=_end_of(status), has_request=has_request, stopped_early=stopped_early
    )


@router.get("/jobs/{job_id}/resume")
def resume_quote(state: State, tab: TabId, job_id: str, steps: str = "", cap: str = "") -> Update:
    return Update(fragments=_quote_fragments(state, tab, state.watchers.job(job_id), steps, cap))


@router.post("/jobs/{job_id}/resume")
def resume(state: State, tab: TabId, job_id: str, token: _Field = "", steps: _Field = "", cap: _Field = "") -> Update:
    with contextlib.closing(state.watchers.job(job_id)) as job:
        status = job.status
        if not (status.has_ended or status.state == "paused"):
            return Update(notice="The job is running already.")
        limits = state.resume_offers.take(tab, token, (job_id, _end_of(status), steps, cap))
        if limits is None:
            fragments = _quote_fragments(state, tab, job, steps, cap)
            return Update(fragments=fragments, error="The quote was out of date. Check the new one, and press again.")
        try:
            job.resume(steps=limits.steps, max_cost_usd=limits.max_cost_usd)
        except JobError as error:  # The token is used up, so another try needs a new quote.
            return Update(fragments=_quote_fragments(state, tab, job, steps, cap), error=error_message(error))
        watcher = state.watchers.watch(job, resume_paused=True)
    return Update(fragments={"resume-heading": resume_heading(watcher)}, notice="The job is starting again.")


def _quote_fragments(state: ConsoleState, tab: str, job: Job, steps_text: str, cap_text: str) -> dict[str, str]:
    status = job.status
    steps = None
    cap: Any = None
    problems = {}
    if status.has_ended:  # Any other job keeps its limits.
        steps = _parse_steps(steps_text)
        cap = typed_number(cap_text.strip().removeprefix("$").strip()) if cap_text.strip() else None
        problems = job.resume_problems(steps=steps, max_cost_usd=cap)
    quote = None
    token = ""
    if not problems:
        estimate = job.quote_resume(steps)
        limits = ResumeLimits(
            steps=estimate["steps_total"] if steps else None, max_cost_usd=float(cap) if cap else None
        )
        token = state.resume_offers.show(tab, limits, (job.id, _end_of(status), steps_text, cap_text))
        quote = quote_html(estimate, _quote_rows(status, estimate, limits), _cap_warnings(status, estimate, limits))
    if steps is None:  # An empty field is no mistake. The form's heading asks for the steps that a finished job needs.
        problems.pop("steps", None)
    steps_problem = problems.get("steps", "").replace(param_name("steps"), '"Total steps"')
    return {
        "resume-steps-error": html("job/field-error", message=steps_problem).strip(),
        "resume-cap-error": html("job/field-error", message=problems.get("max_cost_usd")).strip(),
        "resume-quote": html("job/resume-quote", status=status, quote=quote, token=token),
    }


def _quote_rows(status: Status, estimate: dict[str, Any], limits: ResumeLimits) -> dict[str, str]:
    rows = {"Trains": f"from step {saved_step(status):,}"}
    if estimate["steps_total"]:
        rows["Trains"] += f" to step {estimate['steps_total']:,}"
    cap = limits.max_cost_usd or estimate["max_cost_usd"]
    if cap:
        rows["Cap"] = f"{format_usd(cap)}, of which {format_usd(status.usd or 0)} is already spent"
    return rows


def _cap_warnings(status: Status, estimate: dict[str, Any], limits: ResumeLimits) -> list[str]:
    cap = limits.max_cost_usd or estimate["max_cost_usd"]
    if cap and (status.usd or 0) + (estimate["usd"] or 0) > cap:
        return ["The cap is too low for this quote, so the job is likely to save and stop before its end."]
    return []


def _parse_steps(text: str) -> str | None:
    """Return a total such as "1,000", or an addition such as "+1,000", in the plain digits that the client takes."""
    text = text.strip()
    sign = "+" if text.startswith("+") else ""
    return f"{sign}{typed_number(text.removeprefix('+').strip())}" or None


def _end_of(status: Status) -> str:
    """Return a text that differs for each time that the job has ended."""
    return f"{status.state} {status.step} {status.steps_total} {status.runpod_id}"
