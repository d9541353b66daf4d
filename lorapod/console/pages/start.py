"""The Start page, for the user's job and for the demo: the checklist, the quote, and the button that starts it."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form
from fastapi.responses import HTMLResponse

from lorapod.client import Offer
from lorapod.client.display import count_pictures, describe_cost, offer_rows
from lorapod.client.doctor import Check
from lorapod.client.pasted_keys import HUB_TOKEN, RUNPOD_KEY, KeyKind
from lorapod.config.request import parse_request
from lorapod.console.demo import offline_demo_request
from lorapod.console.job_copy import job_url
from lorapod.console.job_review import JobInputs, JobReview, failed_check, review_job
from lorapod.console.quote import quote_html
from lorapod.console.render import Update, error_message, html, page
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.core.errors import JobError
from lorapod.core.units import format_bytes
from lorapod.models import MODELS

router = APIRouter()
Subject = Literal["start", "demo"]  # the page's address

_KEY_OF_CHECK = {RUNPOD_KEY.label: RUNPOD_KEY, HUB_TOKEN.label: HUB_TOKEN, "Model access": HUB_TOKEN}
_TO_SETTINGS = ("/settings", "Go to Settings")
_LINKS_OF_CHECK = {
    "Data": [("/data", "Go to Data")],
    "Store": [("/setup#store", "Go to Keys"), _TO_SETTINGS],
    "Disk": [("/history", "Delete old jobs in History")],
    **{name: [_TO_SETTINGS] for name in ("Settings", "GPU", "Image", "RunPod", "Model access")},
}
_RENEWED = "Nothing was started, because the quote was out of date. Look at the new one below."
_KEPT_ROWS = ("Runs on", "Store", "Keys sent", "Cap")


@router.get("/start")
def start_page(again: bool = False) -> HTMLResponse:
    return page("start/page", subject="start", again=again)


@router.get("/demo")
def demo_page() -> HTMLResponse:
    return page("start/page", subject="demo", again=True)


@router.get("/checks/{subject}")
def check(state: State, tab: TabId, subject: Subject, again: bool = False) -> Update:
    """Run the checks and get a quote. With `again`, the user wants to repeat a job that has ended."""
    values: dict[str, Any] = {"subject": subject, "again": again}
    try:
        inputs = _inputs(state, tab, subject)
    except JobError as error:
        return _checklist(JobReview(checks=[failed_check(error)]), None, values)
    if state.starter.is_sending(inputs):
        return _show("start/sending", **values)

    review = review_job(state.client(), inputs, may_repeat=again)
    if review.taken_name:
        return _show("start/taken-name", taken=review.taken_name, **values)
    if review.same_job and not (review.offer or review.checks):
        return _show("start/same-job", job=review.same_job, status=review.same_job.status, **values)
    return _checklist(review, state.starter.show(tab, review, inputs) if review.is_ready else None, values)


@router.post("/checks/{subject}")
def check_again(subject: Subject, again: bool = False) -> Update:
    return checking(subject, again=again)


@router.post("/start/name")
def rename(state: State, tab: TabId, name: Annotated[str, Form()] = "", again: bool = False) -> Update:
    name = name.strip()
    if name:
        try:
            parse_request({"params": {"name": name}}, {})
        except JobError:
            return Update(error="Use up to 128 letters, digits, dots, dashes and underscores. Begin with a letter.")
    with state.drafts.editing(tab) as draft:
        draft.update({"name": name})
    return checking("start", again=again)


@router.post("/start/job/{subject}")
def start_job(
    state: State, tab: TabId, subject: Subject, token: Annotated[str, Form()] = "", again: bool = False
) -> Update:
    try:
        job = state.starter.start(state.client(), tab, token, _inputs(state, tab, subject))
    except JobError as error:
        return checking(subject, again=again, message=error_message(error))
    if job is None:
        return checking(subject, again=again, message=_RENEWED)
    state.watchers.watch(job)
    return Update(redirect=job_url(job.id))


def checking(subject: Subject, *, again: bool, message: str = "") -> Update:
    """Take the quote off the page, and have the page ask for a new one."""
    return Update(
        fragments={
            "start-message": html("problems", problems=[message] if message else []),
            "checklist": html("start/checking", subject=subject, again=again),
        }
    )


def _inputs(state: ConsoleState, tab: str, subject: Subject) -> JobInputs:
    if subject == "demo":
        return JobInputs(offline_demo_request(state.folder, state.output), {"out": state.output}, is_demo=True)
    if state.dataset.is_empty():
        raise JobError("dataset", "There are no pictures yet. Add some on the Data page.")
    draft = state.drafts.of(tab)
    return JobInputs(draft.request(state.dataset), {**draft.target(), "out": state.output})


def _show(template: str, **values: Any) -> Update:
    return Update(fragments={"checklist": html(template, **values)})


def _checklist(review: JobReview, token: str | None, values: dict[str, Any]) -> Update:
    offer = review.offer
    return _show(
        "start/checklist",
        review=review,
        token=token,
        quote=quote_html(offer.quote, _summary(offer, values["subject"]), offer.warnings) if offer else None,
        key_kinds=_keys_to_offer(review.checks),
        links_of_check=_LINKS_OF_CHECK,
        describe_cost=describe_cost,
        **values,
    )


def _keys_to_offer(checks: list[Check]) -> list[KeyKind]:
    """Return the kinds of key that may fix a failed check. A key that only has a warning is offered beside those."""
    if all(check.state != "failed" or check.name not in (*_KEY_OF_CHECK, "Store") for check in checks):
        return []
    wanted = [_KEY_OF_CHECK[check.name] for check in checks if check.state != "ok" and check.name in _KEY_OF_CHECK]
    return list(dict.fromkeys(wanted))


def _summary(offer: Offer, subject: Subject) -> dict[str, str]:
    model = "A toy that runs without a GPU" if subject == "demo" else MODELS[offer.model].title
    rows = {"Name": offer.name, "Model": model, "Steps": f"{offer.steps:,}"}
    if offer.dataset:
        count = offer.dataset["count"]
        parts = [f"{count:,} to learn from" if MODELS[offer.model].kind == "video" else count_pictures(count)]
        if offer.dataset["skipped"]:
            parts.append(f"{len(offer.dataset['skipped']):,} left out")
        if offer.upload_bytes:
            parts.append(f"{format_bytes(offer.upload_bytes)} to send")
        rows["Data"] = ", ".join(parts)
    trigger_word = offer.sent["params"].get("trigger_word")
    if trigger_word:
        rows["Trigger word"] = trigger_word
    concepts = offer.asked["params"].get("datasets") or []
    if subject != "demo" and concepts[1:]:
        rows["Concepts"] = "; ".join(_describe_concept(concept, trigger_word) for concept in concepts)
    return rows | {label: text for label, text in offer_rows(offer).items() if label in _KEPT_ROWS}


def _describe_concept(concept: dict[str, Any] | str, jobs_trigger_word: str | None) -> str:
    options = concept if isinstance(concept, dict) else {}
    if options.get("is_reg"):
        return "regularisation"
    return options.get("trigger_word") or jobs_trigger_word or "no trigger word"
