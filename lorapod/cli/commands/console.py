"""The `console` command."""

import contextlib
import importlib.util
import logging
import os
import sys
import time
import webbrowser

from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client.home import read_env_files
from lorapod.console.home import set_up_home
from lorapod.core import log
from lorapod.core.errors import JobError


def run_console(terminal: Terminal, *, host: str, port: int) -> ExitCode:
    if not all(importlib.util.find_spec(module) for module in ("fastapi", "python_multipart", "uvicorn")):
        raise JobError(
            "invalid_request",
            "The console is not installed. Run your install command again with the extra `console`, as in "
            '`uv tool install ".[console]"` in a clone, or `uv tool install "lorapod[console] @ git+https://..."`.',
        )
    home, home_note = set_up_home()
    read_env_files()  # again, because the home folder may have changed
    log.configure()
    logging.getLogger("lorapod").setLevel(logging.WARNING)
    from lorapod.console.access import is_loopback
    from lorapod.console.server import serve

    with contextlib.suppress(KeyboardInterrupt), serve(home, home_note, host, port) as url:
        terminal.info(home_note)
        terminal.answer(f"The console is at {url}. Press Ctrl-C to close it. Your jobs will keep running.")
        if _has_desktop() and is_loopback(host):
            webbrowser.open(url)
        while True:  # On Windows, Ctrl-C interrupts a sleep, but no wait for an event.
            time.sleep(0.2)  # It is short, since a Ctrl-C that comes just before a sleep is seen only after it.
    return ExitCode.DONE


def _has_desktop() -> bool:
    """Return whether the user sits at a screen on which a browser can be opened."""
    has_display = sys.platform in ("darwin", "win32") or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    return sys.stdout.isatty() and has_display
