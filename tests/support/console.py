"""The real console, as a process or in this one, and what its tests do with a browser or with plain HTTP."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx2
from playwright.sync_api import expect

from lorapod.console.access import TAB_HEADER
from tests.support import OWN_ENVIRONMENT, eventually
from tests.support.laptop import LORAPOD

# Uvicorn closes a connection that has been idle for 5 s, which resets a request that is sent just then.
NO_KEEP_ALIVE = httpx2.Limits(max_keepalive_connections=0)
SIZES = {"laptop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 740}}
_LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text()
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


class Tab(httpx2.Client):
    """One browser tab without the browser: it sends the requests that the console's script would."""

    def __init__(self, url, name="tab-1"):
        super().__init__(base_url=url, headers={TAB_HEADER: name}, timeout=300, limits=NO_KEEP_ALIVE)

    def update(self, address, **fields):
        """POST the fields, and return the `Update`, which must have no error."""
        update = self.post(address, data=fields).json()
        assert update["error"] is None
        return update

    def refusal(self, address, **fields):
        """POST the fields, and return the message with which they are refused."""
        message = self.post(address, data=fields).json()["error"]
        assert message
        return message

    def fragments(self, address):
        """Return what an element with this `data-load` gets: HTML by element id."""
        update = self.get(address).json()
        assert update["error"] is None
        return update["fragments"]


def press(page, name):
    """Click the first visible button or link whose name contains this text."""
    either = page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name))
    either.filter(visible=True).first.click()


def download(page, name="Download the LoRA"):
    with page.expect_download(timeout=300_000) as download_event:
        page.get_by_role("link", name=name).first.click(timeout=300_000)
    path = Path("downloads", download_event.value.suggested_filename)
    download_event.value.save_as(path)
    return path


def check_layout(page, name):
    """Check the page on a phone and then on a laptop, in dark and in light colours.

    Nothing may be wider than the window, no text may be cut off or hard to read, and all controls must suit a finger.
    If the variable SCREENSHOTS names a folder, also save a screenshot of each.
    """
    page.wait_for_load_state()  # A click on a link returns before the stylesheets have arrived.
    screenshot_folder = OWN_ENVIRONMENT.get("SCREENSHOTS")
    for label, size in reversed(SIZES.items()):
        page.set_viewport_size(size)
        for colours in ("dark", "light"):
            page.emulate_media(color_scheme=colours)
            if screenshot_folder is not None:
                page.screenshot(path=Path(screenshot_folder, f"{name}-{label}-{colours}.png"), full_page=True)
            faults = page.evaluate(_LAYOUT_FAULTS)
            assert faults == [], f"on a {label}, in {colours} colours: {faults}"


def open_data(page, url):
    page.goto(f"{url}/data")
    expect(page.locator("#data")).to_have_attribute("data-kind", re.compile("."))


def tile(page, name):
    return page.locator(f'.tile[data-name$="{name}"]')


def caption_field(page, name):
    return page.get_by_label(f"Caption of {name}", exact=True)


def choose_files(file_input, files):
    """Give files to an input. It is hidden, so Playwright would not wait until the page's scripts listen to it."""
    file_input.wait_for(state="attached")
    file_input.page.wait_for_load_state()
    file_input.set_input_files(files)


def add_files(page, files, role="picture"):
    """Upload files, given as bytes or text by their names, and wait for the answer."""
    payloads = [
        {"name": name, "mimeType": "", "buffer": content.encode() if isinstance(content, str) else content}
        for name, content in files.items()
    ]
    with page.expect_response(re.compile(r"/data/uploads/[\d-]+$")):
        choose_files(page.locator(f"#{role}-files"), payloads)
    expect(page.locator("#uploads")).to_be_hidden()
