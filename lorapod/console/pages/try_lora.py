"""Trying a job's LoRA: a form, a quote that starts the request, and a gallery of the results."""

import contextlib
import functools
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, UploadFile
from fastapi.responses import FileResponse, HTMLResponse
from pydantic import Field

from lorapod.client import Job, Offer, display
from lorapod.client.generate_command import example_prompt, needs_a_picture
from lorapod.console.quote import quote_html
from lorapod.console.render import Update, html, page
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.console.try_form import LABELS, TryForm, keep_picture
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.units import format_count, format_usd
from lorapod.models import MODELS
from lorapod.run_state.job_settings import JobSettings

router = APIRouter(prefix="/jobs/{job_id}/try")

_QUOTE_ROWS = ("Runs on", "Cap", "Store", "Keys sent")


class _FormWithPictures(TryForm):
    pictures: list[UploadFile | str] = Field(default_factory=list)  # An empty file field may arrive as text.
    needs_picture: bool = False


@router.get("")
def try_page(job_id: str, state: State, step: int = 0) -> HTMLResponse:
    job = state.watchers.job(job_id)
    return page("try/page", job=job, step=step)


@router.get("/form")
def try_form(job_id: str, state: State, step: int = 0) -> Update:
    with contextlib.closing(state.watchers.job(job_id)) as job:
        status = job.status
        if not job.saves():
            return Update(fragments={"try-form": html("try/no-save", job=job, status=status)})
        trained = job.trained()
    saves = trained.saves
    steps = [save.step for save in saves.saves]
    if step not in steps:
        step = saves.recommendation.step or steps[-1]
    settings = trained.settings
    form = html(
        "try/form",
        job=job,
        form=TryForm.for_job(job, _latest_prompts(state, job) or _first_prompt(job, settings), step),
        labels=LABELS,
        wording=Redactor().wording,
        steps=steps,
        recommended_step=saves.recommendation.step,
        trigger_words=settings.process.trigger_words,
        model=settings.model,
        needs_picture=needs_a_picture(settings.model.key) or settings.has_pairs,
    )
    return Update(fragments={"try-form": form})


@router.post("/check")
def check_form(form: Annotated[TryForm, Form()]) -> Update:
    problems = form.problems()
    return _field_errors(problems, [field for field in LABELS if field != "pictures"])


@router.post("/quote")
def show_quote(job_id: str, state: State, tab: TabId, form: Annotated[_FormWithPictures, Form()]) -> Update:
    job = state.watchers.job(job_id)
    folder = state.tries.folder_of(job.id)
    uploads = [upload for upload in form.pictures if not isinstance(upload, str) and upload.filename]
    most_pictures = max(1, MODELS[job.status.model].max_controls)
    problems = form.problems()
    pictures = []
    if form.needs_picture and not uploads:
        problems["pictures"] = "Choose a picture to start from."
    elif len(uploads) > most_pictures:
        problems["pictures"] = f"This model takes at most {display.count_pictures(most_pictures)}. Choose fewer."
    else:
        try:
            pictures = [keep_picture(str(each.filename), each.file.read(), folder / "inputs") for each in uploads]
        except JobError as error:
            problems["pictures"] = str(error)
    update = _field_errors(problems, list(LABELS))
    if problems:
        update.error = f"Check {' and '.join(LABELS[field] for field in problems)}."
        return update

    with state.client() as client:
        offer = client.prepare(form.to_request(job, pictures), out=folder, **form.target())
    token = state.tries.offers.show(tab, offer, job.id)
    update.fragments["try-quote"] = _quote(job, offer, token)
    return update


@router.post("")
def generate(job_id: str, state: State, tab: TabId, token: Annotated[str, Form()] = "") -> Update:
    job = state.watchers.job(job_id)
    offer = state.tries.offers.take(tab, token, job.id)
    notice = None
    if offer:
        state.tries.submit(offer)
    else:
        notice = "That quote was already used, or is out of date. Nothing more was started."
    return Update(fragments={"try-quote": ""} | _gallery(state, job), notice=notice)


@router.get("/gallery")
def gallery(job_id: str, state: State) -> Update:
    return Update(fragments=_gallery(state, state.watchers.job(job_id)))


@router.post("/{name}/cancel")
def cancel(job_id: str, name: str, state: State) -> Update:
    job = state.watchers.job(job_id)
    state.tries.cancel(job.id, name)
    return Update(fragments=_gallery(state, job))


@router.get("/{name}/{file}")
def picture(job_id: str, name: str, file: str, state: State) -> FileResponse:
    folder = state.tries.folder_of(state.watchers.job(job_id).id)
    paths = [path for path in folder.glob("*/*") if (path.parent.name, path.name) == (name, file)]
    if not paths or paths[0].suffix not in (".png", ".mp4", ".jpg"):
        raise HTTPException(HTTPStatus.NOT_FOUND)
    return FileResponse(paths[0], headers={"Cache-Control": "private, max-age=3600"})


def _latest_prompts(state: ConsoleState, job: Job) -> str:
    images: list[dict[str, Any]] = next((each.result["images"] for each in state.tries.of(job.id) if each.result), [])
    return "\n".join(dict.fromkeys(image["prompt"] for image in images if image.get("prompt")))


def _first_prompt(job: Job, settings: JobSettings) -> str:
    """Suggest one of the job's own preview prompts, or else one with its trigger word."""
    trigger_word = settings.process.prompt_trigger
    for preview in job.status.previews:
        if trigger_word in preview["prompt"] and (settings.has_own_prompts or settings.has_pairs):
            return " ".join(preview["prompt"].split())
    if settings.has_pairs or not trigger_word:
        return trigger_word
    return example_prompt(trigger_word)


def _field_errors(problems: dict[str, str], fields: list[str]) -> Update:
    return Update(fragments={f"{field}-error": html("try/error", text=problems.get(field, "")) for field in fields})


def _quote(job: Job, offer: Offer, token: str) -> str:
    all_rows = display.offer_rows(offer)
    rows = {label: all_rows[label] for label in _QUOTE_ROWS if label in all_rows}
    noun = "clip" if MODELS[offer.model].kind == "video" else "picture"
    return html(
        "try/quote",
        job=job,
        token=token,
        what=format_count(offer.steps or 0, noun),
        price=format_usd(offer.quote["usd"]) if offer.costs_money and offer.quote["usd"] else None,
        quote=quote_html(offer.quote, rows, offer.warnings),
    )


def _gallery(state: ConsoleState, job: Job) -> dict[str, str]:
    """Render the running tries apart from the others, so that their progress does not restart a clip."""
    tries = state.tries.of(job.id)
    render = functools.partial(
        html,
        "try/gallery",
        job=job,
        display=display,
        wording=Redactor().wording,
        format_usd=format_usd,
        file_name=lambda image: PurePosixPath(image["file"]).name,
    )
    return {
        "active-tries": render(tries=[each for each in tries if each.is_active], is_first_visit=False),
        "tries": render(tries=[each for each in tries if not each.is_active], is_first_visit=not tries),
    }
