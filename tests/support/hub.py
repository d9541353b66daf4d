"""A loopback stand-in for the Hugging Face Hub's read API. Each repo is a folder; dataset repos are under datasets/."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from tests.support.server import Server
from tests.support.weights import COMMIT


class Hub(Server):
    def __init__(self, folder):
        self.folder = folder
        self.gated = {}  # repo -> the token that has access
        self.requests = []
        self.downloads = []
        self.stall_on = None  # a file name whose body stops halfway until `resume` is set
        self.stalled, self.resume = threading.Event(), threading.Event()
        super().__init__(_Handler)

    def repo(self, name):
        return self.folder / name


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append(self.path)
        is_api = parts[0] == "api"
        kind = "datasets/" if parts[is_api] == "datasets" else ""
        parts = parts[1:] if kind and not is_api else parts
        repo = "/".join(parts[2:4] if is_api else parts[:2])
        root = hub.repo(kind + repo)
        if not repo or not root.is_dir():
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if is_api and parts[4:5] == ["tree"]:
            files = [path for path in root.rglob("*") if path.is_file()]
            tree = [
                {"type": "file", "path": str(p.relative_to(root)), "size": p.stat().st_size, "oid": "0"} for p in files
            ]
            return self._reply(200, json.dumps(tree).encode())
        if is_api:
            return self._reply(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        # As on the Hub, a gated repo lists its files but does not serve them.
        if repo in hub.gated and self.headers.get("Authorization") != f"Bearer {hub.gated[repo]}":
            return self._reply(403 if "Authorization" in self.headers else 401, headers={"X-Error-Code": "GatedRepo"})
        name = "/".join(parts[4:])
        if not (root / name).is_file():
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        body = (root / name).read_bytes()
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{name}")
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        return self._reply(200, body, headers, stall=name == hub.stall_on)

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if stall:
                self.server.stalled.set()
                self.server.resume.wait(120)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass
