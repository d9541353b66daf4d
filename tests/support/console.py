"""The real console as a process, and a browser on it."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support import OWN_ENVIRONMENT, eventually
from tests.support.laptop import LORAPOD

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SIZES = {"laptop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 740}}


def launch_chromium(playwright):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium"
    return playwright.chromium.launch(executable_path=program, args=_QUIET)


class Console:
    def __init__(self, folder, host="127.0.0.1"):
        with socket.create_server((host, 0)) as probe:
            self._words = ["--host", host, "--port", str(port := probe.getsockname()[1])]
        self.url, self._log = f"http://{host}:{port}", folder / "console.log"
        self.start()

    @property
    def said(self):
        return self._log.read_text()

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [LORAPOD, "console", *self._words], stdout=log, stderr=log, env=dict(os.environ)
            )
        eventually(lambda: "The console is at" in self.said or self._process.poll() is not None)
        assert self._process.poll() is None, self.said

    def kill(self):
        self._process.kill()
        self._process.wait()


def look(page, name):
    """Nothing may reach out of the window. With SCREENSHOTS set to a folder, it keeps a picture of each width."""
    for label, size in reversed(SIZES.items()):
        page.set_viewport_size(size)
        page.wait_for_timeout(300)
        with contextlib.suppress(KeyError):
            page.screenshot(path=Path(OWN_ENVIRONMENT["SCREENSHOTS"], f"{name}-{label}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
