"""Who may reach the console. The server runs in this process."""

import io
import os
import re
import signal
import socket
import threading
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from lorapod.console.app import build_app
from lorapod.console.home import set_up_home
from lorapod.console.server import serve
from lorapod.console.state import ConsoleState
from tests.support import eventually
from tests.support.console import Tab, check_layout, press
from tests.support.terminal import run_cli


@pytest.fixture
def home(tmp_path, monkeypatch, capfd):
    """Return the console's home folder. Afterwards, check that the server logged no error."""
    monkeypatch.setenv("LORAPOD_HOME", str(tmp_path / "state"))
    yield tmp_path / "state"
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield str(server.getsockname()[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_the_command_prints_its_address_and_ends_on_ctrl_c(home):
    port = free_port()
    stdout = io.StringIO()

    def press_ctrl_c():
        eventually(stdout.getvalue)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    output = run_cli("console", "--port", str(port), stdout=stdout)

    assert output.stdout.startswith(f"The console is at http://127.0.0.1:{port}.")
    assert f"kept in {home}." in output.stderr


def test_a_port_that_is_in_use_is_refused(home, busy_port):
    assert "cannot be used" in run_cli("console", "--port", busy_port, code=2).stderr


@pytest.mark.parametrize("password", ["", "short"])
def test_another_address_than_loopback_needs_a_long_password(home, busy_port, monkeypatch, password):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", password)

    # The port is busy, so that nothing listens on this address even if the check is broken.
    output = run_cli("console", "--host", "0.0.0.0", "--port", busy_port, code=2)
    assert "Set LORAPOD_CONSOLE_PASSWORD" in output.stderr


def test_on_a_pod_or_a_space_it_prefers_a_volume_and_else_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "me/lorapod")
    mount_point = tmp_path / "data"
    _, note = set_up_home([mount_point])
    assert "may empty" in note

    del os.environ["LORAPOD_HOME"]
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == mount_point)
    home, note = set_up_home([mount_point])
    assert home == mount_point / "lorapod"
    assert note == f"Jobs and their files are kept in {tmp_path}/data/lorapod."


@pytest.fixture
def locked_url(home, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    with serve(*set_up_home(), "127.0.0.1", 0, wrong_password_seconds=0) as url:
        yield url


def test_without_a_password_it_answers_only_its_own_pages_under_its_own_name(url):
    def status(**headers):
        return httpx2.get(f"{url}/home-note", headers=headers).status_code

    assert status() == status(Origin=url) == 200
    assert status(Host="another.example") == status(Origin="http://another.example") == 403
    assert "frame-ancestors 'none'" in httpx2.get(f"{url}/home-note").headers["Content-Security-Policy"]


def test_with_a_password_no_route_answers_before_it(locked_url, tmp_path):
    app = build_app(ConsoleState(tmp_path / "another"))
    routes = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
    routes = [(method, re.sub("{.*?}", "1", path)) for method, path in routes if not path.startswith("/static/")]

    with Tab(locked_url) as visitor:
        visitor.headers["Host"] = "a-pod.example"
        assert "not the password" in visitor.refusal("/login", password="a wrong password")
        assert {visitor.request(method, path).status_code for method, path in routes} == {401}
        visitor.update("/login", password="a long password")
        assert visitor.get("/home-note").status_code == 200


def test_a_form_on_another_site_cannot_post(locked_url):
    assert httpx2.post(f"{locked_url}/login", data={"password": "a long password"}).status_code == 403


def test_behind_tls_the_login_also_holds_in_the_frame_of_a_space(locked_url):
    with Tab(locked_url) as visitor:
        reply = visitor.post("/login", data={"password": "a long password"}, headers={"Origin": "https://me.hf.space"})

    assert {"HttpOnly", "SameSite=none", "Secure"} <= set(reply.headers["Set-Cookie"].split("; "))


def test_an_unknown_address_gets_a_page_with_the_menu(url):
    reply = httpx2.get(f"{url}/no-such-page")

    assert reply.status_code == 404
    assert 'href="/history"' in reply.text


@pytest.mark.browser
def test_a_wrong_password_stays_out_and_the_right_one_opens_the_page(page, locked_url):
    page.goto(f"{locked_url}/data")
    page.get_by_label("Password").fill("a wrong password")
    press(page, "Log in")
    expect(page.get_by_text("not the password")).to_be_visible()
    check_layout(page, "login")

    page.get_by_label("Password").fill("a long password")
    press(page, "Log in")
    expect(page.get_by_role("link", name="Settings", exact=True)).to_be_visible()
    assert page.url == f"{locked_url}/data"


@pytest.mark.browser
@pytest.mark.parametrize("script", ["console.js", "uploads.js"])
def test_a_page_is_not_shown_before_its_scripts_have_arrived(url, browser, script):
    def deliver_late(route):
        page.wait_for_timeout(1000)
        route.continue_()

    with browser.new_page() as page:
        page.route(f"**/static/{script}", deliver_late)
        page.goto(f"{url}/data")
        painted_at = page.wait_for_function("() => performance.getEntriesByType('paint')[0]?.startTime").json_value()
        arrived_at = page.evaluate("url => performance.getEntriesByName(url)[0].responseEnd", f"{url}/static/{script}")

    assert painted_at >= arrived_at
