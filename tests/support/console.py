"""The real console as a process, and a browser to test it with."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support import OWN_ENVIRONMENT, eventually
from tests.support.laptop import LORAPOD

SIZES = {"laptop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 740}}
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def launch_chromium(playwright):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium"
    return playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)


class ConsoleProcess:
    """`lorapod console` on a free port. It keeps that port when it is killed and started again."""

    def __init__(self, folder, host="127.0.0.1"):
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://{host}:{port}"
        self._command = [LORAPOD, "console", "--host", host, "--port", str(port)]
        self._log_file = folder / "console.log"
        self.start()

    @property
    def output(self):
        return self._log_file.read_text()

    def start(self):
        with self._log_file.open("w") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=dict(os.environ))
        eventually(lambda: "The console is at" in self.output or self._process.poll() is not None)
        assert self._process.poll() is None, self.output

    def kill(self):
        self._process.kill()
        self._process.wait()


def check_layout(page, name):
    """Check that nothing is wider than the window, on a phone and then on a laptop.

    If the variable SCREENSHOTS names a folder, also save a screenshot at each size.
    """
    screenshot_folder = OWN_ENVIRONMENT.get("SCREENSHOTS")
    for label, size in reversed(SIZES.items()):
        page.set_viewport_size(size)
        page.wait_for_timeout(300)
        if screenshot_folder is not None:
            page.screenshot(path=Path(screenshot_folder, f"{name}-{label}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
