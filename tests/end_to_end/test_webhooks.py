"""An app that never polls, with the real SDK worker, a real store and a new home for each delivery."""

from http.server import BaseHTTPRequestHandler

import pytest

from lorapod.client import Client
from tests.support import eventually
from tests.support.laptop import steps_in
from tests.support.s3 import SECRET
from tests.support.server import Server


class App(Server):
    def __init__(self, folder):
        self.folder = folder
        self.paths = []
        self.statuses = []
        super().__init__(_Handler)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        app = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        app.paths.append(self.path)
        is_up = len(app.paths) > 2
        if is_up:
            client = Client(app.folder / f"server{len(app.paths)}")
            app.statuses.append(client.handle_webhook(body, endpoint="abc123"))
        self.send_response(200 if is_up else 503)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.mark.long
def test_deliveries_alone_take_a_paused_job_to_its_end(laptop):
    laptop.cloud.webhooks.retry_seconds = 0
    laptop.endpoint.settings["env"] = {"LORAPOD_ALLOW_PRIVATE_URLS": "1"}
    laptop.hold_at(3)
    with App(laptop.folder) as app:
        client = Client()
        client.submit(client.prepare(laptop.request(), endpoint="abc123", webhook=f"{app.url}/hook?token=the-token"))
        laptop.switch_off()
        laptop.wait_for_checkpoint(2)
        with laptop.cloud.lock:
            (run,) = laptop.endpoint.jobs.values()
            run["timeout"] = 0
        eventually(lambda: app.statuses)
        laptop.let_go()
        eventually(lambda: app.statuses[1:])

    assert [status.state for status in app.statuses] == ["queued", "finished"]
    assert app.paths == ["/hook?token=the-token"] * 4
    assert len(laptop.endpoint.accepted) == 2
    stored = {key: laptop.store.read(key) for key in laptop.store.versions()}
    assert not [key for key, content in stored.items() if SECRET.encode() in content]
    assert all(key.startswith("resume/sent-") for key, content in stored.items() if b"the-token" in content)
    result = Client(laptop.folder / "last").job("n", endpoint="abc123").fetch()
    assert steps_in(result["loras"][0]["path"]) == 6
    assert not [key for key in laptop.store.versions() if key.startswith("resume/input-")]
