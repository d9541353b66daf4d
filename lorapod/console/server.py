"""The console's web server, and the checks on who may reach it and which files it serves."""

import asyncio
import hmac
import ipaddress
import os
import shutil
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote

import gradio as gr
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorapod.console.app import build_app
from lorapod.console.render import FILE_ROUTE, error_message, html
from lorapod.console.state import ConsoleState
from lorapod.core import advice
from lorapod.core.errors import JobError

_PASSWORD_VARIABLE = "LORAPOD_CONSOLE_PASSWORD"
_MIN_PASSWORD_LENGTH = 12


def serve(
    home: Path, home_note: str, host: str, port: int, *, open_browser: bool, wrong_password_seconds: float = 1.0
) -> str:
    """Start the server in the background, and return its URL once it listens."""
    password = _read_password(host)
    os.environ[advice.INTERFACE_VARIABLE] = advice.CONSOLE
    state = ConsoleState(home / "console")
    shutil.rmtree(os.environ["GRADIO_TEMP_DIR"], ignore_errors=True)
    app = build_app(state, home_note)
    guard = Middleware(_RequestGuard, output_folder=state.output, has_password=bool(password))
    try:
        app.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            inbrowser=open_browser,
            auth=_password_checker(password, wrong_password_seconds) if password else None,
            auth_message="Enter any user name, and the password of this lorapod console.",
            allowed_paths=[str(state.output)],
            app_kwargs={"middleware": [guard, Middleware(_SavesOnDemand, state=state), Middleware(_UnknownSessions)]},
            max_file_size=state.client().services.settings.limits.dataset_bytes,
            theme=_theme(),
            css=html("page.css"),
            footer_links=[],
            prevent_thread_lock=True,
            quiet=True,
            share=False,
            ssr_mode=False,
            pwa=False,
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
        )
    except OSError:
        raise JobError(
            "invalid_request",
            f"Port {port} of {host} cannot be used. Another program may be using it. Pass another --port or --host.",
        ) from None
    state.watch_unfinished_jobs()
    state.remove_unused_snapshots()
    return str(app.local_url).rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _theme() -> gr.themes.Base:
    # These fonts are on the user's computer. Gradio's own are loaded from the web.
    theme = gr.themes.Base(
        primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    )
    # These colours are darker than Gradio's, for contrast.
    return theme.set(
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*neutral_800",
        input_placeholder_color="*neutral_500",
    )


def _read_password(host: str) -> str:
    """Return the password. It may be empty only if the console listens on a loopback address."""
    password = os.environ.get(_PASSWORD_VARIABLE, "")
    if len(password) >= _MIN_PASSWORD_LENGTH or (not password and is_loopback(host)):
        return password
    if password:
        problem = "The console's password is too short."
    else:
        problem = f"The console needs a password to listen on {host}, because anyone who reaches it can spend money."
    fix = f"Set {_PASSWORD_VARIABLE} to a password of {_MIN_PASSWORD_LENGTH} characters or more."
    raise JobError("invalid_request", f"{problem} {fix}")


def _password_checker(password: str, pause_seconds: float) -> Callable[[str, str], Awaitable[bool]]:
    """Make a login check that slows down guessing: one guess at a time, with a pause after each wrong one."""
    lock = asyncio.Lock()

    async def check_login(user: str, typed_password: str) -> bool:
        async with lock:
            is_correct = hmac.compare_digest(typed_password.encode(), password.strip().encode())
            if not is_correct:
                await asyncio.sleep(pause_seconds)
        return is_correct

    return check_login


class _RequestGuard:
    """Middleware that refuses two kinds of request which Gradio would answer.

    One is for a file outside the output folder: Gradio would also serve its uploads, and follow links. The other
    comes from another site's page. Without a password, such a page could reach the console through a host name
    that points at this computer.
    """

    def __init__(self, app: ASGIApp, output_folder: Path, has_password: bool) -> None:
        self._app = app
        self._output_folder = output_folder.resolve()
        self._has_password = has_password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_allowed(scope):
            await PlainTextResponse("Forbidden", 403)(scope, receive, send)
        elif _is_file_request(scope):
            await self._app(scope, receive, _sandboxed(send))
        else:
            await self._app(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if not self._has_password and not _is_from_own_page(scope):
            return False
        return not _is_file_request(scope) or self._is_output_file(scope["path"])

    def _is_output_file(self, url_path: str) -> bool:
        path = url_path.removeprefix(f"/{FILE_ROUTE}")
        spellings = (path, unquote(path))  # Gradio may decode the path a second time
        if any("\0" in spelling for spelling in spellings):
            return False
        return all(Path(spelling).resolve().is_relative_to(self._output_folder) for spelling in spellings)


class _SavesOnDemand:
    """Middleware that downloads a save from its job's store when a report's link to it is followed."""

    def __init__(self, app: ASGIApp, state: ConsoleState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_lora = _is_file_request(scope) and scope["path"].endswith(".safetensors")
        if is_lora and await self._is_logged_in(scope, receive):
            path = Path(scope["path"].removeprefix(f"/{FILE_ROUTE}"))
            try:
                await asyncio.to_thread(self._state.fetch_save, path)
            except JobError as error:
                if not await asyncio.to_thread(path.exists):
                    await PlainTextResponse(error_message(error), 404)(scope, receive, send)
                    return
        await self._app(scope, receive, send)

    async def _is_logged_in(self, scope: Scope, receive: Receive) -> bool:
        """Ask Gradio, which checks the login only after all middleware has run."""
        statuses = []

        async def note_status(message: Message) -> None:
            statuses.append(message.get("status"))

        await self._app({**scope, "method": "HEAD"}, receive, note_status)
        return HTTPStatus.UNAUTHORIZED not in statuses


class _UnknownSessions:
    """Middleware that ends the event stream of a tab which was opened before the console was restarted.

    Gradio tells such a tab that its session is gone. It then raises, which would print a traceback in the terminal.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except RuntimeError as error:
            if scope.get("path") != "/gradio_api/queue/data" or not isinstance(error.__cause__, HTTPException):
                raise
            await send({"type": "http.response.body", "body": b""})


def _is_file_request(scope: Scope) -> bool:
    return scope.get("path", "").startswith(("/gradio_api/file", "/gradio_api/proxy"))


def _is_from_own_page(scope: Scope) -> bool:
    """Return whether a request is addressed to a loopback name, and was not sent by a page of another origin."""
    headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
    host = headers.get("host", "")
    if "origin" in headers and headers["origin"].partition("//")[2] != host:
        return False
    host_without_port = host.rpartition(":")[0]
    return is_loopback(host) or is_loopback(host_without_port)


def _sandboxed(send: Send) -> Send:
    """Wrap `send` so that the browser runs no script in the response, because a report from a store is not trusted."""

    async def send_sandboxed(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"content-security-policy", b"sandbox allow-downloads")]
        await send(message)

    return send_sandboxed
