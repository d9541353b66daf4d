import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from lorapod.console import server
from lorapod.console.home import set_up_home
from lorapod.console.server import serve
from lorapod.console.state import ConsoleState
from tests.client.worlds import FakeWorld
from tests.support.cloud import IMAGE
from tests.support.console import SIZES, ConsoleProcess, Tab, launch_chromium

# A browser paints no page before its scripts have run. This makes Playwright wait too, which ignores painting.
# A report is left alone. It is sandboxed, so it has no origin and calls no listener.
_HIDE_WHILE_LOADING = """if (origin !== "null") {
  const sheet = new CSSStyleSheet()
  sheet.replaceSync("html { visibility: hidden }")
  document.adoptedStyleSheets = [sheet]
  addEventListener("DOMContentLoaded", () => sheet.replaceSync(""))
}"""


@pytest.fixture
def console(laptop):
    """Return a function that starts the console as a process, so that a test can set its environment first."""
    processes = []

    def start(**options):
        processes.append(ConsoleProcess(laptop.folder, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        assert "Traceback" not in process.output, process.output


@pytest.fixture
def world(monkeypatch):
    """Put the console's clients into the world. Its clock runs, so that their polls are not taken for repeats."""
    world = FakeWorld()
    monkeypatch.setenv("RUNPOD_API_KEY", "unused")
    monkeypatch.setenv("LORAPOD_IMAGE", IMAGE)
    monkeypatch.setenv("LORAPOD_HOME", str(Path("laptop").absolute()))
    monkeypatch.setenv("LORAPOD_POLL_SECONDS", "0.05")
    monkeypatch.setattr("lorapod.client.client.Services", lambda _: world.services(Path("laptop").absolute()))

    def now():
        world.clock.seconds += 0.01
        return world.clock.seconds

    monkeypatch.setattr(world.clock, "now", now)
    return world


@pytest.fixture
def states(monkeypatch):
    """The state of each console that is started. Name this before `url` or `tab`."""
    states = []
    monkeypatch.setattr(server, "ConsoleState", lambda *args: states.append(ConsoleState(*args)) or states[-1])
    return states


@pytest.fixture
def url(tmp_path, monkeypatch, caplog):
    """Run the console in this process, and return its address. A test that needs `laptop` must name that first."""
    monkeypatch.setenv("LORAPOD_HOME", os.environ.get("LORAPOD_HOME", str(tmp_path / "state")))
    with serve(*set_up_home(), "127.0.0.1", 0) as address:
        yield address
    assert [record.exc_text for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def tab(url):
    with Tab(url) as tab:
        yield tab


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture
def page(browser):
    """Open a page. The test fails if any tab asks for anything off this computer, opens an alert or has an error."""
    unexpected = []

    def block_request(route):
        unexpected.append(route.request.url)
        route.abort()

    def answer_dialog(dialog):
        if dialog.type == "alert":
            unexpected.append(dialog.message)
        dialog.accept()

    with browser.new_context(viewport=SIZES["laptop"]) as context:
        context.set_default_timeout(30_000)
        context.route(lambda url: not url.startswith("http://127.0.0."), block_request)
        context.add_init_script(_HIDE_WHILE_LOADING)
        context.on("dialog", answer_dialog)
        context.on("weberror", lambda error: unexpected.append(error.error.message))
        yield context.new_page()
    assert unexpected == []
