"""The settings page. Its inputs are drawn once, and an answer to an edit changes only what is around them."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, Query, Request, UploadFile
from fastapi.responses import HTMLResponse

from lorapod.console.draft import FIELDS_OF_A_KIND, Draft
from lorapod.console.form import LABEL_BY_FIELD, PLACES
from lorapod.console.lora_uploads import keep_loras
from lorapod.console.render import Update, error_message, html, page
from lorapod.console.request_text import as_curl, as_yaml
from lorapod.console.setting_text import as_text, default_params
from lorapod.console.state import ConsoleState, State, TabId
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.models import MODELS
from lorapod.models.choice import GOALS, RECOMMENDED, proposals
from lorapod.models.default_jobs import DEFAULT_JOBS, QUOTED_GPU
from lorapod.models.licences import terms_of

router = APIRouter()


class SettingsUpdate(Update):
    """What settings.js changes besides the fragments. Each entry is for the field of that name."""

    problems: dict[str, str]
    placeholders: dict[str, str]
    unused: list[str]
    values: dict[str, str]  # of the fields that the edit has changed, and that the user did not type in


async def _edits_in_order(request: Request) -> list[tuple[str, Any]]:
    return (await request.form()).multi_items()


@router.get("/settings")
def show_page(from_lora: Annotated[list[str] | None, Query()] = None, model: str = "") -> HTMLResponse:
    """Show the page. A LoRA in the address is only offered, because any site can link here."""
    return page("settings/page", offered_loras=from_lora or [], offered_model=MODELS.get(model))


@router.get("/settings/form")
def show_form(state: State, tab: TabId) -> Update:
    draft = state.drafts.of(tab)
    form_html = html(
        "settings/form",
        form=draft.form.without_secrets(),
        view=_view(state, draft),
        labels=LABEL_BY_FIELD,
        goals=GOALS,
        places=PLACES,
        gpus=KNOWN_GPUS,
        **_model_values(draft),
    )
    return Update(fragments={"settings": form_html})


@router.post("/settings/fields")
def save_fields(
    state: State, tab: TabId, edits: Annotated[list[tuple[str, Any]], Depends(_edits_in_order)]
) -> SettingsUpdate:
    """Save edits in the order in which they were made, since a size belongs to the kind that was open then."""
    kinds = set()
    with state.drafts.editing(tab) as draft:
        kinds.add(draft.kind)
        for name, value in edits:
            draft.update({name: value})
            kinds.add(draft.kind)

    update = _view(state, draft)
    values = _model_values(draft)
    update.fragments = {"about-model": html("settings/about-model", **values)}
    if len(kinds) > 1 or "kind" in dict(edits):
        update.fragments["models"] = html("settings/models", **values)
        update.values = draft.form.without_secrets().model_dump(include=set(FIELDS_OF_A_KIND))
        update.values |= {"kind": draft.kind, "model": draft.model.key}
    return update


@router.post("/settings/lora")
def upload_loras(state: State, tab: TabId, files: list[UploadFile]) -> SettingsUpdate:
    uploads = [(file.filename or "", file.file) for file in files]
    paths = keep_loras(state.folder / "loras", uploads, state.drafts.of(tab).model)
    with state.drafts.editing(tab) as draft:
        draft.start_from(draft.model.key, paths)
    update = _view(state, draft)
    update.values = {"from_lora": draft.form.from_lora}
    return update


@router.post("/settings/start-from")
def start_from_lora(
    state: State, tab: TabId, from_lora: Annotated[list[str], Form()], model: Annotated[str, Form()] = ""
) -> Update:
    with state.drafts.editing(tab) as draft:
        draft.start_from(model or draft.model.key, from_lora)
    return Update(redirect="/settings")


@router.get("/settings/request")
def show_request(state: State, tab: TabId) -> Update:
    draft = state.drafts.of(tab)
    try:
        request = draft.request(state.dataset)
    except JobError as error:
        return Update(fragments={"request": html("settings/request", problem=error_message(error), texts={})})
    target = {} if "endpoint" in draft.problems() else draft.target()
    texts = {"YAML": as_yaml(request, target), "curl": as_curl(request, draft.form.endpoint, state.dataset.link)}
    return Update(fragments={"request": html("settings/request", problem=None, texts=texts)})


def _view(state: ConsoleState, draft: Draft) -> SettingsUpdate:
    redactor = Redactor()
    defaults = default_params(draft.model)
    for name in ("resolution", "num_frames"):
        without_field = draft.model_copy(update={"form": draft.form.model_copy(update={name: ""})})
        defaults[name] = without_field.sizes(state.dataset)[name]
    placeholders = {name: as_text(value) for name, value in defaults.items()}
    if draft.form.from_lora.strip():
        placeholders["lora_rank"] = "that of the LoRA you start from"
    elif draft.form.lokr:
        placeholders["lora_rank"] = "full"
    return SettingsUpdate(
        problems={name: redactor.text(message) for name, message in _problems(state, draft).items()},
        placeholders=placeholders,
        unused=sorted(draft.form.unused_fields(draft.model, draft.kind)),
        values={},
    )


def _problems(state: ConsoleState, draft: Draft) -> dict[str, str]:
    problems = draft.problems()
    if draft.form.where == "pod" and "pod" not in problems:
        gpu_problem = state.gpu_catalog.problem_with(draft.form.gpu)
        if gpu_problem:
            problems["pod"] = gpu_problem
    return problems


def _model_values(draft: Draft) -> dict[str, Any]:
    return {
        "draft": draft,
        "models": proposals(draft.kind),
        "recommended": RECOMMENDED[draft.kind],
        "default_jobs": DEFAULT_JOBS,
        "quoted_gpu": QUOTED_GPU,
        "terms_of": terms_of,
    }
