"""The first page of a visit, and the set-up: the keys, the store and the default model."""

import contextlib
import re
from typing import Annotated, Literal
from urllib.parse import quote, unquote

from fastapi import APIRouter, Form, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import Markup, escape

from lorapod.client.display import describe_default_job
from lorapod.client.pasted_keys import KeyKind
from lorapod.client.setup import MODEL, STORE, ClientSetup, is_set_up
from lorapod.config.supported_models import find_model
from lorapod.console.console_setup import KEY_KINDS
from lorapod.console.pages.start import checking
from lorapod.console.render import Update, error_message, html, page
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.core.errors import JobError
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, proposals
from lorapod.models.licences import describe_licence

router = APIRouter()
_Text = Annotated[str, Form()]
_PAGES_TO_RETURN_TO = re.compile(r"/(data|settings|start|history|jobs/[^/]+(/saves|/try)?)")


def remember_page(state: State, request: Request) -> None:
    """Note the page that is being opened, as the one at which the next visit begins."""
    if request.method == "GET" and _PAGES_TO_RETURN_TO.fullmatch(request.url.path):
        with contextlib.suppress(OSError):  # A job's page must open while the disk is full, so that it can be stopped.
            state.drafts.remember_page(quote(request.url.path))


@router.get("/")
def first_page(state: State) -> RedirectResponse:
    return RedirectResponse("/setup" if _is_first_visit(state) else _last_page(state))


@router.get("/home-note")
def home_note(state: State) -> Update:
    return Update(fragments={"home-note": escape(state.home_note)})


@router.get("/setup")
def setup_page(state: State) -> HTMLResponse:
    setup = state.setup.current()
    model = MODELS.get(setup.in_effect(MODEL) or "")
    parts = {kind.variable: _key_card(setup, kind) for kind in KEY_KINDS.values()} | _shared_parts(setup)
    return page(
        "welcome/page",
        is_first_visit=_is_first_visit(state),
        parts=parts,
        key_kinds=KEY_KINDS.values(),
        file=setup.file,
        goals=GOALS,
        models_by_kind={kind: proposals(kind) for kind in GOALS},
        chosen_model=model,
        chosen_kind=_kind_to_show(state, model),
        describe_price=describe_default_job,
        describe_licence=describe_licence,
    )


@router.post("/setup/keys/{variable}")
def save_key(
    state: State, variable: Literal["RUNPOD_API_KEY", "HF_TOKEN"], key: _Text = "", shown_on: _Text = "/setup"
) -> Update:
    kind = KEY_KINDS[variable]
    notice = state.setup.save_key(kind, key)
    if shown_on != "/setup":
        return checking("start", again=shown_on != "/start").model_copy(update={"notice": notice})
    setup = state.setup.current()
    return Update(fragments={variable: _key_card(setup, kind)} | _shared_parts(setup), notice=notice)


@router.post("/setup/store")
def save_store(state: State, url: _Text = "") -> Update:
    saved_url = state.setup.save_store(url)
    return Update(fragments=_shared_parts(state.setup.current()), notice=f"Jobs will save their LoRAs in {saved_url}.")


@router.post("/setup/model")
def save_model(
    state: State,
    tab: TabId,
    kind: Annotated[Literal["image", "video", "edit"], Form()],
    image: _Text = "",
    video: _Text = "",
    edit: _Text = "",
) -> Update:
    """Save the model that is ticked for the chosen kind as the default, and use it for the tab's next job."""
    model = find_model({"image": image, "video": video, "edit": edit}[kind])
    try:
        with state.setup.editing() as setup:
            setup.set_model(model)
    except JobError as error:  # It is shown with a link to the model's terms.
        return Update(fragments={"model-problem": html("problems", problems=[error_message(error)])})
    with state.drafts.editing(tab) as draft:
        draft.update({"kind": kind, "model": model.key})
    return Update(redirect="/data")


@router.post("/setup/skip")
def train_here(state: State, tab: TabId) -> Update:
    state.drafts.remember_page("/data")
    with state.drafts.editing(tab) as draft:
        draft.form.where = "local"
    return Update(redirect="/data")


def _kind_to_show(state: ConsoleState, default_model: Model | None) -> str:
    """Only the model is saved as a default. If it suits several kinds, the latest draft tells which is meant."""
    if default_model is None:
        return "image"
    last_kind = state.drafts.last_kind
    return last_kind if last_kind in default_model.kinds else default_model.kind


def _is_first_visit(state: ConsoleState) -> bool:
    return not (is_set_up() or state.drafts.last_page or state.client().jobs())


def _last_page(state: ConsoleState) -> str:
    address = state.drafts.last_page or "/data"
    if address.startswith("/jobs/"):
        try:
            state.watchers.job(unquote(address.split("/")[2]))
        except JobError:
            return "/data"
    return address


def _key_card(setup: ClientSetup, kind: KeyKind) -> str:
    return Markup(html("welcome/key", kind=kind, is_saved=bool(setup.in_effect(kind.variable))))


def _shared_parts(setup: ClientSetup) -> dict[str, str]:
    """Return the parts of the page that any step may change, by their elements' ids."""
    return {
        "store": Markup(html("welcome/store", store=setup.in_effect(STORE))),
        "override-warnings": Markup(html("problems", problems=setup.overrides())),
    }
