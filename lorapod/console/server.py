"""Starting the server, and who may reach it."""

import asyncio
import hmac
import ipaddress
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote

import gradio as gr
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorapod.console.app import build
from lorapod.console.render import FILES, html
from lorapod.console.state import ConsoleState
from lorapod.core import advice
from lorapod.core.errors import JobError

PASSWORD = "LORAPOD_CONSOLE_PASSWORD"
_SHORTEST_PASSWORD = 12
_WRONG_PASSWORD_SECONDS = 1.0
_DARKER = {
    "body_text_color_subdued": "*neutral_500",
    "block_title_text_color": "*neutral_800",
    "input_placeholder_color": "*neutral_500",
}
_FONTS = ["system-ui", "sans-serif"]  # Gradio's own come from the web


def serve(home: Path, about_home: str, host: str, port: int, *, open_browser: bool) -> str:
    """Returns its address once it listens."""
    password = os.environ.get(PASSWORD, "")
    if (password or not is_loopback(host)) and len(password) < _SHORTEST_PASSWORD:
        why = "is too short" if password else f"is needed on {host}, as the console can spend money"
        raise JobError(
            "invalid_request", f"A password {why}: set {PASSWORD} to {_SHORTEST_PASSWORD} characters or more."
        )
    os.environ[advice.INTERFACE_VARIABLE] = advice.CONSOLE
    desk = ConsoleState(home / "console")
    shutil.rmtree(os.environ["GRADIO_TEMP_DIR"], ignore_errors=True)
    app = build(desk, about_home)
    try:
        app.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            inbrowser=open_browser,
            auth=_checker(password) if password else None,
            auth_message="lorapod. Any user name will do.",
            allowed_paths=[str(desk.output)],
            app_kwargs={"middleware": [Middleware(_Guard, files=desk.output, is_open=not password)]},
            max_file_size=desk.client().services.settings.limits.dataset_bytes,
            theme=gr.themes.Base(primary_hue="indigo", font=_FONTS, font_mono=["ui-monospace", "monospace"]).set(
                **_DARKER
            ),
            css=html("page.css"),
            footer_links=[],
            prevent_thread_lock=True,
            quiet=True,
            **dict.fromkeys(("share", "ssr_mode", "pwa", "mcp_server", "run_history", "enable_monitoring"), False),
        )
    except OSError:
        raise JobError(
            "invalid_request", f"Port {port} of {host} cannot be used: pass another --port or --host."
        ) from None
    desk.watch_open_jobs()
    return str(app.local_url).rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _checker(password: str) -> Callable[[str, str], Awaitable[bool]]:
    turn = asyncio.Lock()

    async def is_right(user: str, typed: str) -> bool:
        async with turn:  # one guess at a time, and a pause after each wrong one
            if not (right := hmac.compare_digest(typed.encode(), password.strip().encode())):
                await asyncio.sleep(_WRONG_PASSWORD_SECONDS)
        return right

    return is_right


class _Guard:
    """Gradio would also serve its uploads and follow links. And without a password, another site's page could
    reach the console through a name that points at this computer."""

    def __init__(self, app: ASGIApp, files: Path, is_open: bool) -> None:
        self._app, self._files, self._is_open = app, files.resolve(), is_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_sandboxed(message: Message) -> None:
            if message["type"] == "http.response.start":  # a report comes from a store, and must run nothing here
                message["headers"] = [*message["headers"], (b"content-security-policy", b"sandbox")]
            await send(message)

        path = scope.get("path", "")
        is_file = path.startswith(("/gradio_api/file", "/gradio_api/proxy"))
        if scope["type"] == "http" and (self._is_foreign(scope) or (is_file and not self._is_a_jobs(path))):
            await PlainTextResponse("Forbidden", 403)(scope, receive, send)
        else:
            await self._app(scope, receive, send_sandboxed if is_file else send)

    def _is_foreign(self, scope: Scope) -> bool:
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        host = headers.get("host", "")
        is_own_page = headers.get("origin", f"//{host}").partition("//")[2] == host
        return self._is_open and not (is_own_page and any(map(is_loopback, (host, host.rpartition(":")[0]))))

    def _is_a_jobs(self, path: str) -> bool:
        names = {(name := path.removeprefix(f"/{FILES}")), unquote(name)}
        return "\0" not in "".join(names) and all(Path(each).resolve().is_relative_to(self._files) for each in names)
