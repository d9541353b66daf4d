"""HTML and error messages for the pages. All text goes through the templates, which escape it."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from urllib.parse import quote

import gradio as gr
from markupsafe import escape

from lorapod.core.errors import as_job_error
from lorapod.core.redact import Redactor
from lorapod.report.rendering import render

log = logging.getLogger(__name__)

FILE_ROUTE = "gradio_api/file="
# Options for an event that shows no spinner. If it fires again while it runs, it runs once more afterwards.
IN_BACKGROUND: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "always_last"}
_P = ParamSpec("_P")
_T = TypeVar("_T")


def html(template: str, **values: Any) -> str:
    """Render one of the console's templates. A name without an extension means an HTML template.

    A template must pass any text that may hold a secret through `masked`. `link_to` gives the URL of a job's file.
    """
    name = template if "." in template else f"{template}.html"
    return render(f"console-{name}", masked=Redactor().text, link_to=_link_to, **values)


def panel(*, js_on_load: str | None = None, **options: Any) -> gr.HTML:
    """Make a component for the console's own HTML, without Gradio's default style and script."""
    return gr.HTML(apply_default_css=False, js_on_load=js_on_load, **options)


def error_message(error: Exception) -> str:
    """Describe any exception for the user, without secrets. An unexpected one is also logged with its traceback."""
    job_error = as_job_error(error)
    if job_error is not error:
        log.error("The console had an unexpected error.", exc_info=error)
    return Redactor().text(str(job_error))


def show_errors(handler: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate an event handler so that whatever it raises appears as a pop-up message on the page."""

    @functools.wraps(handler)
    def wrapper(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return handler(*arguments, **options)
        except Exception as error:
            message = str(escape(error_message(error)))  # Gradio shows it as HTML
            raise gr.Error(message, duration=20, print_exception=False) from None

    return wrapper


def _link_to(path: Path | str) -> str:
    return FILE_ROUTE + quote(Path(path).as_posix())  # with slashes, a report's relative links work on Windows too
