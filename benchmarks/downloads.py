"""hf_transfer's ranges beside a download in one piece, from a loopback server that throttles each connection.

`python -m benchmarks.downloads`
"""

import argparse
import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from lorapod.client import parallel_download

_PIECE = 2**16
_Way = Callable[[str, Mapping[str, str], Path, int], bool]


def throttled(content: bytes, bytes_per_second: float) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            first, end = (int(asked[1]), min(int(asked[2]) + 1, len(content))) if asked else (0, len(content))
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(end - first))
            if asked:
                self.send_header("Content-Range", f"bytes {first}-{end - 1}/{len(content)}")
            self.end_headers()
            started = time.perf_counter()
            for at in range(first, end, _PIECE):
                piece = content[at : min(at + _PIECE, end)]
                time.sleep(max(0, started + (at + len(piece) - first) / bytes_per_second - time.perf_counter()))
                self.wfile.write(piece)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 4 * parallel_download.CONNECTIONS  # a connection that finds it full waits for a second

    return Server(("127.0.0.1", 0), Handler)


def measure(size: int, bytes_per_second: float, pairs: int) -> list[tuple[float, float]]:
    """Each pair's seconds: in ranges, with the start of their process, and in one piece."""
    content = os.urandom(size)

    def seconds(way: _Way) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path, started = Path(folder, "lora"), time.perf_counter()
            is_done = way(f"http://127.0.0.1:{server.server_port}/lora", {}, path, size)
            taken = time.perf_counter() - started
            if not (is_done and path.read_bytes() == content):
                raise RuntimeError(f"{way.__name__} did not fetch the file")
        return taken

    with throttled(content, bytes_per_second) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            return [
                (seconds(parallel_download.in_ranges), seconds(parallel_download.in_one_piece)) for _ in range(pairs)
            ]
        finally:
            server.shutdown()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=172, help="the file; the default is a FLUX LoRA of rank 16")
    parser.add_argument("--mb-per-second", type=float, default=20, help="of each connection; inf for no throttle")
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args(arguments)
    pairs = measure(round(options.mb * 1e6), options.mb_per_second * 1e6, options.pairs)
    ranges, whole = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = [second / first for first, second in pairs]
    print(
        f"{options.mb:g} MB at {options.mb_per_second:g} MB/s a connection: hf_transfer {ranges:.2f} s, in one piece "
        f"{whole:.2f} s: ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
