"""Who may reach the console: its password, and the checks that keep other sites' pages out."""

import asyncio
import hmac
import ipaddress
import os
import secrets
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorapod.console.render import page
from lorapod.core.errors import JobError

# The console's script sends this header with each request. A browser lets no other site's page do so.
TAB_HEADER = "X-Lorapod-Tab"

_PASSWORD_VARIABLE = "LORAPOD_CONSOLE_PASSWORD"
_MIN_PASSWORD_LENGTH = 12
_COOKIE = "lorapod_login"
_CONTENT_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors {frame_ancestors}"
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def read_password(host: str) -> str:
    """Return the password. It may be empty only if the console listens on a loopback address."""
    password = os.environ.get(_PASSWORD_VARIABLE, "").strip()
    if len(password) >= _MIN_PASSWORD_LENGTH or (not password and is_loopback(host)):
        return password
    if password:
        problem = "The console's password is too short."
    else:
        problem = f"The console needs a password to listen on {host}, because anyone who reaches it can spend money."
    fix = f"Set {_PASSWORD_VARIABLE} to a password of {_MIN_PASSWORD_LENGTH} characters or more."
    raise JobError("invalid_request", f"{problem} {fix}")


class Login:
    """The password, and the cookie of the browsers that have given it. A restart logs them out."""

    def __init__(self, password: str, wrong_password_seconds: float) -> None:
        self._password = password
        self._wrong_password_seconds = wrong_password_seconds
        self._token = secrets.token_urlsafe()
        self._lock = asyncio.Lock()

    def is_logged_in(self, request: Request) -> bool:
        return hmac.compare_digest(request.cookies.get(_COOKIE, "").encode(), self._token.encode())

    async def log_in(self, typed_password: str, request: Request, response: Response) -> None:
        """Set the cookie, or raise. Guesses are checked one at a time, with a pause after each wrong one."""
        async with self._lock:
            if not hmac.compare_digest(typed_password.strip().encode(), self._password.encode()):
                await asyncio.sleep(self._wrong_password_seconds)
                raise JobError("invalid_request", "That is not the password of this console.")
        # A Space shows the console in a frame, which gets only cookies that are secure and not tied to one site.
        is_secure = request.headers.get("origin", "").startswith("https://")
        response.set_cookie(
            _COOKIE, self._token, httponly=True, secure=is_secure, samesite="none" if is_secure else "lax"
        )


class AccessGuard:
    """Middleware that answers only the console's own user, and tells the browser to run only the console's scripts."""

    def __init__(self, app: ASGIApp, login: Login | None) -> None:
        self._app = app
        self._login = login
        self._policy = _CONTENT_POLICY.format(frame_ancestors="https://huggingface.co" if login else "'none'")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.setdefault("Content-Security-Policy", self._policy)
                headers.setdefault("Cache-Control", "no-store")
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Referrer-Policy"] = "same-origin"
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        if request.method not in ("GET", "HEAD") and TAB_HEADER not in request.headers:
            return PlainTextResponse("Forbidden", HTTPStatus.FORBIDDEN)
        if self._login is None:
            return None if _is_from_own_page(request) else PlainTextResponse("Forbidden", HTTPStatus.FORBIDDEN)
        path = request.scope["path"]
        if path == "/login" or path.startswith("/static/") or self._login.is_logged_in(request):
            return None
        return page("login", status_code=HTTPStatus.UNAUTHORIZED)


def _is_from_own_page(request: Request) -> bool:
    """Return whether a request is addressed to a loopback name, and was not sent by a page of another origin.

    Such a page could otherwise reach the console through a host name of its own that points at this computer.
    """
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("//")[2] != host:
        return False
    host_without_port = host.rpartition(":")[0]
    return is_loopback(host) or is_loopback(host_without_port)
