"""A loopback stand-in for the Hugging Face Hub. Each repo is a folder; dataset repos are under datasets/."""

import base64
import collections
import hashlib
import json
import math
import re
import shutil
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import yaml

from tests.support.hub_buckets import BucketRoutes
from tests.support.server import Server
from tests.support.weights import COMMIT
from tests.support.xet import XetStorage

WRITE_TOKEN = "the-write-token"
READ_TOKEN = "the-read-token"
REPOS_TOKEN = "the-token-for-repos"  # a fine-grained one, which may write to repos but not to buckets
SQUASH_SECONDS = 36 * 3600  # until a squash shows in the quota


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
        self.id = uuid.uuid4().hex
        self.xet = XetStorage()
        self.upload_times = {}  # of the files in buckets, by path
        self.now = time.time
        self.quota = math.inf
        self.on_change = lambda: None  # called after each commit, and each change to a bucket
        self._history = collections.defaultdict(dict)  # repo -> (path, content) -> when it stops counting
        super().__init__(_Handler)

    def repo(self, name):
        return self.folder / name

    def used_bytes(self, apart_from=()):
        """Add up the files in buckets, and every version that was committed to a repo. `apart_from` has suffixes."""
        with self.lock:
            sizes = [(path.name, path.stat().st_size) for path in self.repo("buckets").rglob("*") if path.is_file()]
            for versions in self._history.values():
                sizes += [(path, len(content)) for (path, content), end in versions.items() if end > self.now()]
        return sum(size for path, size in sizes if not path.endswith(apart_from))

    def is_full(self):
        return self.quota < math.inf and self.used_bytes() >= self.quota

    def add_to_history(self, repo, files):
        self._history[repo] |= dict.fromkeys(files.items(), math.inf)

    def history(self, repo):
        """Return the path and the content of every version that was ever committed, unless it has been purged."""
        with self.lock:
            return list(self._history[repo])

    def lfs_files(self, repo):
        """List each large file's content once, under one of its names, as the Hub does."""
        files = {}
        for path, content in self.history(repo):
            oid = hashlib.sha256(content).hexdigest()
            if oid in self.blobs:
                entry = {"fileOid": oid, "filename": path, "oid": "0", "size": len(content)}
                files.setdefault(oid, entry | {"pushedAt": "2026-01-01T00:00:00.000Z"})
        return list(files.values())

    def purge(self, repo, oids):
        """Delete large files' content for good. A file that still points to it is lost too."""
        with self.lock:
            for path, content in self.history(repo):
                if hashlib.sha256(content).hexdigest() in oids:
                    del self._history[repo][path, content]
                    file = self.repo(repo) / path
                    if file.is_file() and file.read_bytes() == content:
                        file.unlink()
            self.blobs = {oid: content for oid, content in self.blobs.items() if oid not in oids}

    def squash(self, repo):
        self.squashes[repo] += 1
        for (path, content), end in self._history[repo].items():
            file = self.repo(repo) / path
            if not (file.is_file() and file.read_bytes() == content):
                self._history[repo][path, content] = min(end, self.now() + SQUASH_SECONDS)

    def delete_repo(self, repo):
        with self.lock:
            shutil.rmtree(self.repo(repo))
            self.private.discard(repo)
            self._history.pop(repo, None)


class _Handler(BucketRoutes, BaseHTTPRequestHandler):
    def parse_request(self):
        is_valid = super().parse_request()
        if is_valid:
            self.server.requests.append(self.path)
        return is_valid

    def do_GET(self):
        hub = self.server
        if self.is_for_buckets():
            return self.serve_buckets()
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
        if is_api and parts[2:] == ["lfs-files"]:
            return self._json(hub.lfs_files(repo))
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
        if self.is_for_buckets():
            return self.serve_buckets(body)
        if not self.may_write():
            return self.refuse_writing()
        if path == "/api/repos/create":
            request = json.loads(body)
            return self.create(f"{request['organization']}/{request['name']}", request)
        if path == "/api/validate-yaml":
            return self._validate(json.loads(body)["content"])
        if path.endswith(".git/info/lfs/objects/batch"):
            if hub.is_full():
                return self.refuse_for_quota()
            return self._json({"objects": [self._upload_of(entry) for entry in json.loads(body)["objects"]]})
        owner, name, action = path.split("/")[3:6]
        repo = f"{owner}/{name}"
        if not hub.repo(repo).is_dir():
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "preupload":
            return self._json({"files": [_upload_mode(file) for file in json.loads(body)["files"]]})
        if action == "lfs-files":
            hub.purge(repo, json.loads(body)["deletions"]["sha"])
            return self._json({})
        if action == "super-squash":
            hub.squash(repo)
            return self._json({})
        with hub.lock:
            return self._commit(repo, [json.loads(line) for line in body.splitlines()[1:]])

    def do_DELETE(self):
        request = json.loads(self._body())
        repo = f"{request['organization']}/{request['name']}"
        if not self.may_write():
            return self.refuse_writing()
        if not self.server.repo(repo).is_dir():
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        self.server.delete_repo(repo)
        return self._json({})

    def may_write(self):
        tokens = [WRITE_TOKEN] if self.is_for_buckets() else [WRITE_TOKEN, REPOS_TOKEN]
        return self.headers.get("Authorization") in [f"Bearer {token}" for token in tokens]

    def refuse_writing(self):
        status = 403 if "Authorization" in self.headers else 401
        return self._reply(status, headers={"X-Error-Message": "You may not write here"})

    def refuse_for_quota(self):
        return self._reply(403, headers={"X-Error-Message": "Private repository storage limit reached"})

    def _whoami(self):
        if self.headers.get("Authorization") == f"Bearer {REPOS_TOKEN}":
            scope = {"entity": {"type": "user", "name": "me"}, "permissions": ["repo.content.read", "repo.write"]}
            token = {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}
            return self._json({"name": "me", "auth": {"accessToken": token}})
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

    def create(self, repo, request):
        url = {"url": f"http://{self.headers['Host']}/{repo}"}
        with self.server.lock:
            if self.server.repo(repo).is_dir():
                return self._json(url, 409)
            if request.get("visibility") == "private":
                self.server.private.add(repo)
            self.server.repo(repo).mkdir(parents=True)
            if not repo.startswith("buckets/"):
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
        hub.add_to_history(repo, added)
        hub.on_change()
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
    entry = {"type": kind, "path": path.relative_to(root).as_posix(), "size": path.stat().st_size, "oid": "0"}
    if path.is_file() and (root / ".gitattributes").exists() and path.suffix in (".safetensors", ".jpg", ".png"):
        entry["lfs"] = {"oid": hashlib.sha256(path.read_bytes()).hexdigest(), "size": entry["size"], "pointerSize": 130}
    return entry
