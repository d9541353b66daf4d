"""`console`."""

import contextlib
import importlib.util
import logging
import os
import sys
import threading

from lorapod.cli.terminal import Exit, Terminal
from lorapod.client.home import read_env_files
from lorapod.console.home import settle
from lorapod.core import log
from lorapod.core.errors import JobError


def console(terminal: Terminal, *, host: str, port: int) -> Exit:
    if not importlib.util.find_spec("gradio"):
        raise JobError("invalid_request", "The console is an extra: run pip install 'lorapod[console]'.")
    home, about_home = settle()
    read_env_files()
    log.configure()
    logging.getLogger("lorapod").setLevel(logging.WARNING)
    # Imported only now, as Gradio reads its folder from the environment.
    from lorapod.console.server import is_loopback, serve

    has_screen = sys.stdout.isatty() and (sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ})
    url = serve(home, about_home, host, port, open_browser=bool(has_screen) and is_loopback(host))
    terminal.say(about_home)
    terminal.say(f"The console is at {url}. Ctrl-C closes it, and jobs go on.", is_answer=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
    return Exit.DONE
