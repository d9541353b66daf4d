import os

import pytest
from playwright.sync_api import expect, sync_playwright

from lorapod.console.home import set_up_home
from lorapod.console.server import serve
from tests.support.console import SIZES, ConsoleProcess, Tab, launch_chromium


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
        context.on("dialog", answer_dialog)
        context.on("weberror", lambda error: unexpected.append(error.error.message))
        yield context.new_page()
    assert unexpected == []
