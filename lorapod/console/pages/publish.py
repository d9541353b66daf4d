"""Publishing one save to the Hugging Face Hub."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Form
from fastapi.responses import HTMLResponse

from lorapod.client import publish
from lorapod.console.render import Update, error_message, html, page
from lorapod.console.state import State
from lorapod.core.errors import JobError
from lorapod.models import MODELS
from lorapod.models.licences import describe_licence

router = APIRouter(prefix="/jobs/{job_id}/saves/{step}/publish")

_LABELS = {"repo": publish.REPO_LABEL, "public": publish.PUBLIC_LABEL, "replace": publish.REPLACE_LABEL}
_Checkbox = Annotated[bool, Form()]


@router.get("")
def publish_page(job_id: str, step: int, state: State) -> HTMLResponse:
    job = state.watchers.job(job_id)
    model = MODELS[job.status.model]
    return page("saves/publish", job=job, step=step, model=model, licence=describe_licence(model))


@router.get("/form")
def publish_form(job_id: str, step: int, state: State) -> Update:
    job = state.watchers.job(job_id)
    try:
        account = publish.require_account()
    except JobError as error:
        return Update(fragments={"publish": html("saves/no-token", message=error_message(error))})
    return Update(
        fragments={"publish": html("saves/publish-form", job=job, step=step, account=account, labels=_LABELS)}
    )


@router.post("")
def publish_save(
    *,
    job_id: str,
    step: int,
    state: State,
    repo: Annotated[str, Form()] = "",
    public: _Checkbox = False,
    replace: _Checkbox = False,
    previews: _Checkbox = False,
) -> Update:
    with contextlib.closing(state.watchers.job(job_id)) as job:
        result = job.publish(repo.strip(), step=step, public=public, replace=replace, previews=previews)
    return Update(fragments={"publish": html("saves/published", result=result)})
