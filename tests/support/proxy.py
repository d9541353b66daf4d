"""A loopback proxy that makes a server slow or unreliable."""

import http.client
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from tests.support.server import Server

DROP = "drop"  # halfway through the request
DROP_REPLY = "drop reply"  # the server has acted, and half of its answer arrives
HANG = "hang"


@dataclass(frozen=True)
class Seen:
    method: str
    path: str
    size: int
    time: float


class Proxy(Server):
    """`fault(request)` returns None, one of the words above, a status, or a status and its headers."""

    request_queue_size = 64

    def __init__(self, target):
        self.target, self.fault, self.seen = urlsplit(target).netloc, lambda request: None, []
        self.bytes_per_second = None  # of all uploads together
        self.closed, self._link, self._free_at = threading.Event(), threading.Lock(), 0
        super().__init__(_Handler)

    def __exit__(self, *args):
        self.closed.set()
        super().__exit__(*args)

    def pace(self, size):
        if self.bytes_per_second:
            with self._link:
                self._free_at = due = max(self._free_at, time.monotonic() - 0.05) + size / self.bytes_per_second
            time.sleep(max(0, due - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _pass_on(self):
        size = int(self.headers.get("Content-Length", 0))
        self.server.seen.append(seen := Seen(self.command, unquote(self.path), size, time.monotonic()))
        fault = self.server.fault(seen)
        if fault == HANG:
            self.server.closed.wait()
            raise ConnectionError
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            self.rfile.read(size)
            return self._reply(status, [*headers.items(), ("Content-Length", 0)], b"")
        server = http.client.HTTPConnection(self.server.target)
        try:
            if fault == DROP and not size:
                raise ConnectionError
            # With the Host that the client signed.
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            server.request(self.command, self.path, self._body(size, fault == DROP) if size else None, headers)
            reply = server.getresponse()
            body = reply.read()
        finally:
            server.close()
        kept = [(k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
        if not reply.getheader("Content-Length"):
            kept.append(("Content-Length", len(body)))
        if fault == DROP_REPLY:
            if body:
                self._reply(reply.status, kept, body[: len(body) // 2])
            raise ConnectionError
        return self._reply(reply.status, kept, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on

    def _body(self, size, dropped):
        left = size // 2 if dropped else size
        while left:
            if not (chunk := self.rfile.read(min(left, 2**18))):
                raise ConnectionError
            self.server.pace(len(chunk))
            left -= len(chunk)
            yield chunk
        if dropped:
            raise ConnectionError

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
