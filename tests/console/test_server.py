"""Who may reach the console, and which files."""

import os
from pathlib import Path

import httpx2
import pytest

from lorapod.console import home


@pytest.mark.parametrize("password", ["", "short"])
def test_another_address_than_loopback_needs_a_long_password(laptop, monkeypatch, password):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", password)

    assert "set LORAPOD_CONSOLE_PASSWORD" in laptop.run("console", "--host", "0.0.0.0", code=2).stderr


def test_it_serves_its_jobs_files_and_no_others_and_only_under_its_own_name(laptop, console):
    url, home = console().url, laptop.folder / "state"
    for path in (own := home / "console/output/n/report.html", home / ".env", home / "console/uploads/a.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (own.parent / "link").symlink_to(home / ".env")

    def status(path, **headers):
        return httpx2.get(f"{url}/gradio_api/file={path}", headers=headers).status_code

    reply = httpx2.get(f"{url}/gradio_api/file={own}")
    assert (reply.text, reply.headers["Content-Security-Policy"]) == ("text", "sandbox")
    others = [home / ".env", home / "console/uploads/a.png", own.parent / "link", "photos/0.png", laptop.cloud.url]
    assert {status(path) for path in [*others, f"{own.parent}/%2E%2E/%2E%2E/desk.json"]} == {403}
    assert status(own, Host="another.example") == status(own, Origin="http://another.example") == 403
    assert "cannot be used" in laptop.run("console", "--port", url.rpartition(":")[2], code=2).stderr


def test_with_a_password_nothing_is_served_before_it(laptop, console, monkeypatch):
    monkeypatch.setenv("LORAPOD_CONSOLE_PASSWORD", "a long password")
    url, own = console().url, laptop.folder / "state/console/output/log.txt"
    own.write_text("text")
    paths = ("config", f"gradio_api/file={own}")

    with httpx2.Client(base_url=url, headers={"Host": "a-pod.example"}) as visitor:
        assert visitor.post("login", data={"username": "me", "password": "a wrong password"}).status_code == 400
        assert [visitor.get(path).status_code for path in paths] == [401, 401]
        assert visitor.post("gradio_api/queue/join", json={"data": [], "fn_index": 0}).status_code == 401
        visitor.post("login", data={"username": "me", "password": "a long password"})
        assert [visitor.get(path).status_code for path in paths] == [200, 200]


def test_on_a_pod_or_a_space_it_prefers_a_volume_and_else_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "me/lorapod")
    monkeypatch.setattr(home, "_VOLUMES", [tmp_path / "data"])
    assert "may empty" in home.settle()[1]

    del os.environ["LORAPOD_HOME"]
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == tmp_path / "data")
    assert home.settle() == (tmp_path / "data/lorapod", f"Jobs and their files are kept in {tmp_path}/data/lorapod.")
