import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import SIZES, Console, launch_chromium


@pytest.fixture
def console(laptop):
    """Starts it, once the test has set its environment."""
    started = []

    def start(**options):
        started.append(Console(laptop.folder, **options))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        assert "Traceback" not in each.said, each.said


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page, strays = launch_chromium(playwright).new_context(viewport=SIZES["laptop"]).new_page(), []
        page.set_default_timeout(60_000)
        page.context.route(
            lambda url: not url.startswith("http://127.0.0."),
            lambda route: strays.append(route.request.url) or route.abort(),
        )
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else strays.append(dialog.message))
        yield page
        assert strays == []
