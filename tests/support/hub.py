"""A loopback stand-in for the Hugging Face Hub. Each repo is a folder; dataset repos are under datasets/."""

import base64
import collections
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import yaml

from tests.support.server import Server
from tests.support.weights import COMMIT

WRITE_TOKEN = "the-write-token"
READ_TOKEN = "the-read-token"


class Hub(Server):
    request_queue_size = 64

    def __init__(self, folder):
        self.folder = folder
        self.gated = {}  # repo -> the token that has access
        self.private = set()
        self.requests = []  # the path of every request, of any method
        self.downloads = []
        self.commits = collections.defaultdict(list)  # repo -> the paths that each one added
        self.deleted = collections.defaultdict(list)
        self.validated = []  # the model cards that were sent for validation
        self.takes_cards = True
        self.squashes = collections.Counter()
        self.blobs = {}  # SHA-256 -> the content of an LFS file
        self.lock = threading.RLock()  # makes all files of a commit appear at once
        self.stall_on = None  # a file name whose body stops halfway until `resume` is set
        self.stalled = threading.Event()
        self.resume = threading.Event()
        super().__init__(_Handler)

    def repo(self, name):
        return self.folder / name


class _Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        is_valid = super().parse_request()
        if is_valid:
            self.server.requests.append(self.path)
        return is_valid

    def do_GET(self):
        hub = self.server
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        if parts == ["api", "whoami-v2"]:
            return self._whoami()
        is_api = parts[0] == "api"
        if is_api:  # api/models/owner/repo/... or api/datasets/owner/repo/...
            is_dataset = parts[1] == "datasets"
            parts = parts[2:]
        else:  # owner/repo/resolve/revision/file, with datasets/ before it for a dataset
            is_dataset = parts[0] == "datasets"
            parts = parts[1:] if is_dataset else parts
        repo = "/".join(parts[:2])
        root = hub.repo(f"datasets/{repo}" if is_dataset else repo)
        if not repo or not root.is_dir() or (repo in hub.private and "Authorization" not in self.headers):
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if is_api and parts[2:3] == ["tree"]:
            return self._tree(root, root.joinpath(*parts[4:]))
        if is_api:
            return self._json({"id": repo, "sha": COMMIT, "private": repo in hub.private})
        return self._file(repo, root, "/".join(parts[4:]))

    do_HEAD = do_GET

    def _file(self, repo, root, name):
        hub = self.server
        # As on the Hub, a gated repo lists its files but does not serve them.
        if repo in hub.gated and self.headers.get("Authorization") != f"Bearer {hub.gated[repo]}":
            return self._reply(403 if "Authorization" in self.headers else 401, headers={"X-Error-Code": "GatedRepo"})
        with hub.lock:
            body = (root / name).read_bytes() if (root / name).is_file() else None
        if body is None:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{name}")
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        return self._reply(200, body, headers, stall=name == hub.stall_on)

    def do_PUT(self):
        body = self._body()
        oid = self.path.rpartition("/")[2]
        if hashlib.sha256(body).hexdigest() != oid:
            return self._reply(400)
        self.server.blobs[oid] = body
        return self._reply(200)

    def do_POST(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        body = self._body()
        if self.headers.get("Authorization") != f"Bearer {WRITE_TOKEN}":
            status = 403 if "Authorization" in self.headers else 401
            return self._reply(status, headers={"X-Error-Message": "You may not write here"})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            return self._validate(json.loads(body)["content"])
        if path.endswith(".git/info/lfs/objects/batch"):
            return self._json({"objects": [self._upload_of(entry) for entry in json.loads(body)["objects"]]})
        owner, name, action = path.split("/")[3:6]
        repo = f"{owner}/{name}"
        if not hub.repo(repo).is_dir():
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "preupload":
            return self._json({"files": [_upload_mode(file) for file in json.loads(body)["files"]]})
        if action == "super-squash":
            hub.squashes[repo] += 1
            return self._json({})
        with hub.lock:
            return self._commit(repo, [json.loads(line) for line in body.splitlines()[1:]])

    def _whoami(self):
        roles = {f"Bearer {WRITE_TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}
        role = roles.get(self.headers.get("Authorization"))
        return self._json({"name": "me", "auth": {"accessToken": {"role": role}}}) if role else self._reply(401)

    def _tree(self, root, folder):
        with self.server.lock:
            if not folder.is_dir():
                return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
            paths = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
            tree = [_tree_entry(path, root) for path in paths]
        return self._json(tree)

    def _create(self, request):
        repo = f"{request['organization']}/{request['name']}"
        url = {"url": f"http://{self.headers['Host']}/{repo}"}
        with self.server.lock:
            if self.server.repo(repo).is_dir():
                return self._json(url, 409)
            if request.get("visibility") == "private":
                self.server.private.add(repo)
            self.server.repo(repo).mkdir(parents=True)
            (self.server.repo(repo) / ".gitattributes").touch()
        return self._json(url)

    def _validate(self, card):
        self.server.validated.append(card)
        data = yaml.safe_load(card.split("\n---\n")[0])
        is_valid = self.server.takes_cards and re.fullmatch(r"[\w.-]+/[\w.-]+", data["base_model"])
        if not is_valid:
            return self._json({"errors": [{"message": "not a valid card"}]}, 400)
        return self._json({"errors": []})

    def _upload_of(self, entry):
        upload = {"upload": {"href": f"http://{self.headers['Host']}/lfs/{entry['oid']}"}}
        return entry if entry["oid"] in self.server.blobs else entry | {"actions": upload}

    def _commit(self, repo, lines):
        hub = self.server
        root = hub.repo(repo)
        deleted = [line["value"]["path"] for line in lines if line["key"] == "deletedFile"]
        added = {
            value["path"]: hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
            for value in (line["value"] for line in lines if line["key"] != "deletedFile")
        }
        if not all((root / name).is_file() for name in deleted):
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        for name, content in added.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        for name in deleted:
            (root / name).unlink()
        hub.commits[repo].append(list(added))
        hub.deleted[repo] += deleted
        return self._json({"commitUrl": f"http://{self.headers['Host']}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    def _body(self):
        size = int(self.headers["Content-Length"])
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        return body

    def _json(self, value, status=200):
        return self._reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _reply(self, status, body=b"", headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2])
            if stall:
                self.server.stalled.set()
                self.server.resume.wait(120)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


def _upload_mode(file):
    is_binary = b"\0" in base64.b64decode(file["sample"]) or file["path"].endswith(".safetensors")
    return {"path": file["path"], "uploadMode": "lfs" if is_binary else "regular", "shouldIgnore": False}


def _tree_entry(path, root):
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": "0"}
