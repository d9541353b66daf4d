"""Who may reach the console, and which files. The server runs in this process."""

import io
import os
import signal
import socket
import threading
from pathlib import Path
from urllib.parse import urljoin

import gradio as gr
import httpx2
import pytest

from lorapod.client import Client
from lorapod.console.home import set_up_home
from lorapod.console.server import serve
from tests.support import eventually
from tests.support.media import photo
from tests.support.pages import section
from tests.support.terminal import run_cli


@pytest.fixture
def home(tmp_path, monkeypatch, capfd):
    """Return the console's home folder. Afterwards, close the test's server and check that it logged no error."""
    monkeypatch.setenv("LORAPOD_HOME", str(tmp_path / "state"))
    yield tmp_path / "state"
    gr.close_all(verbose=False)
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield str(server.getsockname()[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_server():
    home, note = set_up_home()
    return serve(home, note, "127.0.0.1", free_port(), open_browser=False, wrong_password_seconds=0)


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


def test_it_serves_its_jobs_files_and_no_others_and_only_under_its_own_name(home, cloud):
    url = start_server()
    photo(Path("photos/0.png"))
    job_file = home / "console/output/n/report.html"
    for path in (job_file, home / ".env", home / "console/uploads/a.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (job_file.parent / "link").symlink_to(home / ".env")

    def status(path, **headers):
        return httpx2.get(f"{url}/gradio_api/file={path}", headers=headers).status_code

    reply = httpx2.get(f"{url}/gradio_api/file={job_file}")
    assert reply.text == "text"
    assert reply.headers["Content-Security-Policy"] == "sandbox allow-downloads"
    others = [home / ".env", home / "console/uploads/a.png", job_file.parent / "link", "photos/0.png", cloud.url]
    assert {status(path) for path in [*others, f"{job_file.parent}/%2E%2E/%2E%2E/desk.json"]} == {403}
    assert status(job_file, Host="another.example") == status(job_file, Origin="http://another.example") == 403


def test_with_a_password_nothing_is_served_before_it(home, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    url = start_server()
    job_file = home / "console/output/log.txt"
    job_file.write_text("text")
    paths = ("config", f"gradio_api/file={job_file}")

    with httpx2.Client(base_url=url, headers={"Host": "a-pod.example"}) as visitor:
        assert visitor.post("login", data={"username": "me", "password": "a wrong password"}).status_code == 400
        assert [visitor.get(path).status_code for path in paths] == [401, 401]
        assert visitor.post("gradio_api/queue/join", json={"data": [], "fn_index": 0}).status_code == 401
        visitor.post("login", data={"username": "me", "password": "a long password"})
        assert [visitor.get(path).status_code for path in paths] == [200, 200]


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


def test_a_tab_from_before_a_restart_is_told_so_and_logs_no_error(home):
    address = start_server()

    response = httpx2.get(f"{address}/gradio_api/queue/data", params={"session_hash": "earlier"})

    assert '"session_not_found":true' in response.text


@pytest.mark.parametrize("laptop", ["folder"], indirect=True)
def test_a_reports_link_downloads_its_save_but_only_after_the_login(laptop, monkeypatch, request):
    request.addfinalizer(lambda: gr.close_all(verbose=False))
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    output = laptop.folder / "state/console/output"
    laptop.hold_at(3)
    laptop.train_here()
    client = Client()
    job = client.submit(client.prepare(laptop.request(sample_every=2), out=output))
    url = start_server()
    laptop.let_go()
    job.wait(300)
    report = output / "n/report.html"
    eventually((output / "n/result.json").exists)
    href = section(report.read_bytes(), "previews").find(".//a").get("href")
    report.with_name(href).unlink()  # A remote job's earlier saves are only in its store.
    link = urljoin(f"{url}/gradio_api/file={report}", href)

    with httpx2.Client(base_url=url) as visitor:
        assert (visitor.get(link).status_code, report.with_name(href).exists()) == (401, False)
        visitor.post("login", data={"username": "me", "password": "a long password"})
        assert visitor.get(link).content == laptop.store.read("n_000000002.safetensors")
        assert "steps: 2, 4, 6" in visitor.get(link.replace("000000002", "000000003")).text
