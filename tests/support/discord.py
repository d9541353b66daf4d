"""One Discord webhook on loopback, with the documented limits. What breaks one is refused, and listed in `faults`."""

import email
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

from tests.support.server import Server

TOKEN = "t0ken-of-the-webhook-which-is-secret"
_PATH = f"/api/webhooks/123/{TOKEN}"


@dataclass
class Message:
    texts: list[str]  # as posted, and after each edit
    files: dict[str, bytes] = field(default_factory=dict)
    thread: str | None = None


class Discord(Server):
    def __init__(self):
        super().__init__(_Handler)
        self.webhook = self.url + _PATH
        self.messages, self.deleted, self.faults, self.statuses = [], set(), [], []
        self.calls, self.seconds = 50, 2.0  # the rate limit
        self.tells_limit = True  # in headers; one that is shared with other senders shows only as a 429
        self.largest_file = 10 * 2**20
        self.broken = None  # a status, which every call then gets
        self.answering, self._lock = threading.Event(), threading.Lock()  # clear it, and calls act but get no reply
        self.answering.set()
        self._left, self._reset, self._told_to_wait = 0, 0.0, False

    def __exit__(self, *args):
        self.answering.set()
        super().__exit__(*args)

    def answer(self, *request):
        with self._lock:
            now = time.monotonic()
            if now >= self._reset:
                self._left, self._reset, self._told_to_wait = self.calls, now + self.seconds, False
            self._left, wait = self._left - 1, round(self._reset - now + 0.001, 3)
            if self._left < 0:
                self.faults += ["It did not wait."] if self._told_to_wait else []
                status, reply = 429, {"message": "You are being rate limited.", "retry_after": wait, "global": False}
            else:
                status, reply = (self.broken, {"code": 10015}) if self.broken else self._act(*request)
            self._told_to_wait = status == 429 or (self.tells_limit and self._left == 0)
            self.statuses.append(status)
            limits = {"X-RateLimit-Remaining": max(0, self._left), "X-RateLimit-Reset-After": wait}
            return status, reply, limits if self.tells_limit else {}

    def _act(self, method, target, headers, body):
        url, (payload, files) = urlsplit(target), _parts(headers["Content-Type"], body)
        query, text = parse_qs(url.query), payload.get("content", "")
        rules = {
            "It names no User-Agent of its own.": "python" not in headers.get("User-Agent", "python").lower(),
            "Its content is empty or too long.": 0 < len(text.encode("utf-16-le")) // 2 <= 2000,
            "It allows mentions.": payload.get("allowed_mentions") == {"parse": []},
            "It has an unknown field.": payload.keys() <= {"content", "allowed_mentions", "flags"},
        }
        if broken := [rule for rule, is_kept in rules.items() if not is_kept]:
            self.faults += broken
            return 400, {"code": 50035}
        if any(len(content) > self.largest_file for content in files.values()):
            return 413, {"code": 40005}
        (thread,) = query.get("thread_id", [None])
        if (method, url.path) == ("POST", _PATH):
            self.messages.append(Message([text], files, thread))
            return (200, {"id": str(len(self.messages))}) if query.get("wait") == ["true"] else (204, None)
        for number, message in enumerate(self.messages, 1):
            is_there = number not in self.deleted and thread == message.thread
            if (method, url.path) == ("PATCH", f"{_PATH}/messages/{number}") and is_there:
                message.texts.append(text)
                return 200, {"id": str(number)}
        return 404, {"code": 10008 if url.path.startswith(f"{_PATH}/messages/") else 10015}


def _parts(kind, body):
    if kind == "application/json":
        return json.loads(body), {}
    form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).get_payload()
    parts = {part.get_param("name", header="Content-Disposition"): part for part in form}
    payload = json.loads(parts.pop("payload_json").get_payload(decode=True))
    return payload, {p.get_filename(): p.get_payload(decode=True) for n, p in parts.items() if n.startswith("files[")}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        status, reply, headers = self.server.answer(self.command, self.path, self.headers, sent)
        self.server.answering.wait()
        body = json.dumps(reply).encode() if reply else b""
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json", "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_PATCH = do_POST

    def log_message(self, *_):
        pass
