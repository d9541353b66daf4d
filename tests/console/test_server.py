"""Who may reach the console, and which files."""

import os
from pathlib import Path

import httpx2
import pytest

from lorapod.console.home import set_up_home


@pytest.mark.parametrize("password", ["", "short"])
def test_another_address_than_loopback_needs_a_long_password(laptop, monkeypatch, password):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", password)

    assert "set LORAPOD_CONSOLE_PASSWORD" in laptop.run("console", "--host", "0.0.0.0", code=2).stderr


def test_it_serves_its_jobs_files_and_no_others_and_only_under_its_own_name(laptop, console):
    url = console().url
    home = laptop.folder / "state"
    job_file = home / "console/output/n/report.html"
    for path in (job_file, home / ".env", home / "console/uploads/a.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (job_file.parent / "link").symlink_to(home / ".env")

    def status(path, **headers):
        return httpx2.get(f"{url}/gradio_api/file={path}", headers=headers).status_code

    reply = httpx2.get(f"{url}/gradio_api/file={job_file}")
    assert reply.text == "text"
    assert reply.headers["Content-Security-Policy"] == "sandbox"
    others = [home / ".env", home / "console/uploads/a.png", job_file.parent / "link", "photos/0.png", laptop.cloud.url]
    assert {status(path) for path in [*others, f"{job_file.parent}/%2E%2E/%2E%2E/desk.json"]} == {403}
    assert status(job_file, Host="another.example") == status(job_file, Origin="http://another.example") == 403
    assert "cannot be used" in laptop.run("console", "--port", url.rpartition(":")[2], code=2).stderr


def test_with_a_password_nothing_is_served_before_it(laptop, console, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    url = console().url
    job_file = laptop.folder / "state/console/output/log.txt"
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
