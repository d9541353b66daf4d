"""A server of files under signed links."""

from http.server import BaseHTTPRequestHandler

from tests.support.server import Server

SIGNATURE = "s3cr3t"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        if self.server.barrier:
            self.server.barrier.wait(60)
        content = self.server.files.get(self.path.partition("?")[0])
        self.send_response(404 if content is None else 200)
        self.end_headers()  # with no length, so only the bytes that arrive can be counted
        self.wfile.write(content or b"")

    def log_message(self, *args):
        pass


class Site(Server):
    def __init__(self):
        self.files = {}
        self.seen = []
        self.barrier = None
        super().__init__(_Handler)

    def links(self, files, signature=SIGNATURE):
        """Serve the files, and return their links. A file that is None gets a dead link."""
        self.files |= {f"/{name}": content for name, content in files.items()}
        return [f"{self.url}/{name}?X-Amz-Signature={signature}" for name in files]
