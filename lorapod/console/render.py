"""HTML and error messages for the pages. All text goes through the templates, which escape it."""

import logging
from typing import Any

from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from lorapod.core.errors import as_job_error
from lorapod.core.redact import Redactor
from lorapod.report.rendering import environment

log = logging.getLogger(__name__)


class Update(BaseModel):
    """What a page changes in answer to one of its requests."""

    fragments: dict[str, str] = {}  # the new HTML inside each element, by the element's id
    notice: str | None = None  # text that is shown for a few seconds
    error: str | None = None  # text that is shown in the form that was sent
    redirect: str | None = None  # the address of the page to go to
    reload: bool = False


def html(template: str, **values: Any) -> str:
    """Render a template, such as "job/summary". It must pass any text that may hold a secret through `masked`."""
    templates = environment("lorapod.console", "lorapod.report")
    masked = values.pop("masked", None) or Redactor().text
    return templates.get_template(f"{template}.html.jinja").render(values, masked=masked)


def page(template: str, *, status_code: int = 200, **values: Any) -> HTMLResponse:
    """Render a whole page, from a template that extends layout.html.jinja."""
    return HTMLResponse(html(template, **values), status_code)


def error_message(error: Exception) -> str:
    """Describe any exception for the user, without secrets. An unexpected one is also logged with its traceback."""
    job_error = as_job_error(error)
    if job_error is not error:
        log.error("The console had an unexpected error.", exc_info=error)
    return Redactor().text(str(job_error))
