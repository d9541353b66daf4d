"""The example app on two servers, each with a home of its own, against the stand-in for RunPod and the toy model."""

import contextlib
import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys

import httpx2
import pytest
from PIL import Image

from lorapod.demo import MODEL
from tests.support import ROOT, eventually
from tests.support.cloud.machines import kill_all_with
from tests.support.console import NO_KEEP_ALIVE
from tests.support.marks import marked_files, marked_photos

SECRET = "a secret & more " * 2
CUSTOMER = "Zoë+1@example.com"
PATH = f"/customers/{CUSTOMER}"
TOY_PARAMS = {"MODEL": "flux_dev", "STEPS": "2", "RESOLUTION": "64"}


class AppServer:
    """The app, started by the guide's command. All that it writes is under `folder`."""

    def __init__(self, folder, listener, webhook_url):
        self.folder = folder
        self._log = folder.with_suffix(".log")
        (folder / "temp").mkdir(parents=True)
        env = {"APP_ENDPOINT": "abc123", "APP_URL": webhook_url, "APP_WEBHOOK_SECRET": SECRET}
        env |= {"HOME": str(folder), "LORAPOD_HOME": str(folder / "home"), "TMPDIR": str(folder / "temp")}
        guide = (ROOT / "docs" / "guides" / "app.md").read_text(encoding="utf-8")
        command = [sys.executable, "-m", *shlex.split(re.search(r"^uvicorn .*", guide, re.MULTILINE)[0])]
        command += ["--app-dir", str(ROOT), "--fd", str(listener.fileno())]
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "pass_fds": [listener.fileno()]}
            subprocess.Popen(command, cwd=folder, env=os.environ | env, **options)
        self.http = httpx2.Client(base_url=url_of(listener), timeout=120, limits=NO_KEEP_ALIVE)

    def close(self):
        self.http.close()
        kill_all_with("LORAPOD_HOME", str(self.folder / "home"))

    def said(self):
        return self._log.read_text()

    def news(self):
        return [json.loads(line) for line in self.said().splitlines() if line.startswith("{")]

    def upload(self, photos):
        return self.http.post(f"{PATH}/photos", files=[("photos", photo) for photo in photos])

    def generate(self):
        return self.http.post(f"{PATH}/headshots", json={"scene": "in a library"})


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def servers(laptop, tmp_path):
    """Two servers. Every webhook goes to the second."""
    laptop.cloud.image_env = {"LORAPOD_PARAM_MODEL_PATH": str(MODEL)}
    laptop.endpoint.settings["env"] |= {f"LORAPOD_PARAM_{key}": value for key, value in TOY_PARAMS.items()}
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        yield [
            stack.enter_context(contextlib.closing(AppServer(tmp_path / name, listener, url_of(listeners[1]))))
            for name, listener in zip(("first", "second"), listeners, strict=True)
        ]


def stored_keys(laptop):
    return [
        entry["Key"] for entry in laptop.store.client.list_objects_v2(Bucket=laptop.store.bucket).get("Contents", [])
    ]


def delivered(laptop, count):
    """Wait for that many calls of the webhook, and check that the app has accepted each."""
    eventually(lambda: len(laptop.cloud.webhooks.calls) >= count)
    assert [status for _, status in laptop.cloud.webhooks.calls] == [200] * count


def test_a_customer_uploads_trains_generates_and_is_deleted(laptop, servers, tmp_path):
    first, second = servers
    marks = marked_photos(tmp_path / "phone")
    photos = [("../image.png", path.read_bytes()) for path in sorted((tmp_path / "phone").glob("*.png"))]

    def have_no_photos():
        with contextlib.suppress(FileNotFoundError):  # A temporary folder may go just after the answer.
            return not any(marked_files(server.folder, marks) for server in servers)

    assert first.generate().status_code == 404
    refused = first.upload([*photos, ("notes.txt", b"not a photo")])
    assert refused.status_code == 422, first.said()
    assert [bad["photo"] for bad in refused.json()["detail"]["bad_photos"]] == ["notes.txt"]
    eventually(have_no_photos)
    assert stored_keys(laptop) == []

    laptop.cloud.has_workers = False
    assert first.upload(photos).json()["state"] == "queued", first.said()
    assert first.upload(photos).json()["state"] == "queued"
    assert first.upload(photos[:1]).status_code == 409
    assert first.generate().status_code == 409
    eventually(have_no_photos)
    assert not list(second.folder.glob("home/jobs/*"))
    laptop.cloud.has_workers = True
    delivered(laptop, 1)
    trained = {"action": "train", "state": "finished", "fraction": 1, "error": None, "pictures": []}
    assert second.news() == [{"customer": CUSTOMER} | trained]
    assert first.http.get(PATH).json() == second.upload(photos).json() == trained
    assert len(laptop.endpoint.accepted) == 1
    assert second.http.post("/webhook?secret=wröng", json={"id": "job1"}).status_code == 403

    assert first.generate().status_code == 202, first.said()
    delivered(laptop, 2)
    news = second.news()[1]
    assert (news["customer"], news["action"], news["state"]) == (CUSTOMER, "generate", "finished")
    (link,) = news["pictures"]
    picture = httpx2.get(link).content
    assert Image.open(io.BytesIO(picture)).size == (64, 64)
    marks.append(picture[-200:-140])
    eventually(have_no_photos)

    laptop.cloud.has_workers = False
    assert first.generate().status_code == 202  # It is still in the queue when the customer is deleted.
    assert second.http.delete(PATH).status_code == 204, second.said()
    assert stored_keys(laptop) == []
    laptop.cloud.has_workers = True
    delivered(laptop, 3)

    assert [server.http.get(PATH).status_code for server in servers] == [404, 404]
    assert len(second.news()) == 2
    assert httpx2.get(link).status_code == 404
    assert stored_keys(laptop) == []
    assert [name for name in marked_files(tmp_path, marks) if not name.startswith("phone/")] == []
    assert not any(text in server.said() for server in servers for text in ("a+secret", "Traceback"))
