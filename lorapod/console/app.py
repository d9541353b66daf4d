"""The console's app: its pages, its static files, and what a failure looks like."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from lorapod import report
from lorapod.console.access import TAB_HEADER, AccessGuard, Login
from lorapod.console.pages import (
    compare,
    data,
    data_captions,
    data_files,
    history,
    job,
    job_files,
    job_resume,
    job_reuse,
    saves,
    settings,
    start,
    try_lora,
    welcome,
)
from lorapod.console.render import Update, error_message, page
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError

_CHART_STYLE = Path(report.__file__).with_name("templates") / "chart.css"
_PAGES = (
    *(welcome, data, data_files, data_captions, settings, start),
    *(job, job_files, job_resume, job_reuse, saves, try_lora, history, compare),
)


def build_app(state: ConsoleState, login: Login | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(welcome.remember_page)])
    app.state.console = state
    for module in _PAGES:
        app.include_router(module.router)
    app.add_api_route("/static/chart.css", lambda: FileResponse(_CHART_STYLE))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    if login:
        _add_login(app, login)

    app.add_exception_handler(HTTPException, _show_missing_page)
    app.add_exception_handler(RequestValidationError, _show_missing_page)
    app.middleware("http")(_show_errors)
    app.add_middleware(AccessGuard, login=login)
    return app


def _add_login(app: FastAPI, login: Login) -> None:
    @app.post("/login")
    async def log_in(request: Request, response: Response, password: Annotated[str, Form()] = "") -> Update:
        await login.log_in(password, request, response)
        return Update(reload=True)


async def _show_errors(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        return await call_next(request)
    except Exception as error:
        status = HTTPStatus.BAD_REQUEST if isinstance(error, JobError) else HTTPStatus.INTERNAL_SERVER_ERROR
        return _failure(request, error_message(error), status)


def _show_missing_page(request: Request, error: Exception) -> Response:
    return _failure(request, "The console has nothing at this address.", HTTPStatus.NOT_FOUND)


def _failure(request: Request, message: str, status: HTTPStatus) -> Response:
    """Answer the console's script with an update, and a link that the user has followed with a page."""
    if TAB_HEADER in request.headers:
        return JSONResponse(Update(error=message).model_dump(), status)
    return page("failure", status_code=status, message=message)
