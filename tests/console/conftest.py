import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import SIZES, ConsoleProcess, launch_chromium


@pytest.fixture
def console(laptop):
    """Return a function that starts the console, so that a test can set its environment first."""
    processes = []

    def start(**options):
        processes.append(ConsoleProcess(laptop.folder, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        assert "Traceback" not in process.output, process.output


@pytest.fixture
def page():
    """Open a browser page. The test fails if it asks for anything off this computer, or if a script opens an alert."""
    unexpected = []

    def block_request(route):
        unexpected.append(route.request.url)
        route.abort()

    def answer_dialog(dialog):
        if dialog.type == "confirm":
            dialog.accept()
        else:
            unexpected.append(dialog.message)

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_context(viewport=SIZES["laptop"]).new_page()
        page.set_default_timeout(60_000)
        page.context.route(lambda url: not url.startswith("http://127.0.0."), block_request)
        page.on("dialog", answer_dialog)
        yield page
        assert unexpected == []
