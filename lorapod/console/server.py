"""Starting and stopping the console's web server."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from lorapod.console.access import Login, read_password
from lorapod.console.app import build_app
from lorapod.console.state import ConsoleState
from lorapod.core import advice
from lorapod.core.errors import JobError

_SHUTDOWN_SECONDS = 2


@contextlib.contextmanager
def serve(home: Path, home_note: str, host: str, port: int, *, wrong_password_seconds: float = 1.0) -> Iterator[str]:
    """Run the server in the background while the block runs, and yield its URL."""
    password = read_password(host)
    login = Login(password, wrong_password_seconds) if password else None
    with _listen(host, port) as listener, advice.wording_for(advice.CONSOLE):
        state = ConsoleState(home / "console", home_note)
        config = uvicorn.Config(
            build_app(state, login), log_level="error", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            state.start()
            host_in_url = f"[{host}]" if ":" in host else host
            yield f"http://{host_in_url}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(_SHUTDOWN_SECONDS + 1)
            state.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        raise JobError(
            "invalid_request",
            f"Port {port} of {host} cannot be used. Another program may be using it. Pass another --port or --host.",
        ) from None
