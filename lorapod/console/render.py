"""What the pages show. All text goes through the templates, which escape it."""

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
FILES = "gradio_api/file="
QUIETLY: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "always_last"}
_P = ParamSpec("_P")
_T = TypeVar("_T")


def html(template: str, **values: Any) -> str:
    """A template puts text that may hold a secret through `masked`."""
    name = template if "." in template else f"{template}.html"
    return render(f"console-{name}", masked=Redactor().text, link_to=_link_to, **values)


def panel(**options: Any) -> gr.HTML:
    return gr.HTML(apply_default_css=False, **{"js_on_load": None} | options)


def cause(error: Exception) -> str:
    if (known := as_job_error(error)) is not error:
        log.error("A page has failed", exc_info=error)
    return Redactor().text(str(known))


def telling_errors(handler: Callable[_P, _T]) -> Callable[_P, _T]:
    """As a notice on the page."""

    @functools.wraps(handler)
    def run(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return handler(*arguments, **options)
        except Exception as error:
            raise gr.Error(str(escape(cause(error))), duration=20, print_exception=False) from None

    return run


def _link_to(path: Path | str) -> str:
    return FILES + quote(str(path))
