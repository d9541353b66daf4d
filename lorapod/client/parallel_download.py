"""Two ways to download one file from a link: in parallel ranges through hf_transfer, or in one piece."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import httpx2

from lorapod.core.errors import is_disk_full
from lorapod.core.urls import silence_http_logs

CONNECTIONS = 16
RANGE_BYTES = 4 * 2**20
STALL_SECONDS = 120  # A connection that finishes no range in this time is too slow to gain from ranges.
_RETRIES = 3
# The child imports nothing else, so that it starts at once. The alarm ends it even if its parent is gone.
_CHILD_CODE = """
import json, signal, sys
import hf_transfer
stall_seconds, *arguments = json.load(sys.stdin)
signal.alarm(stall_seconds)
hf_transfer.download(*arguments, lambda _: signal.alarm(stall_seconds))
"""


def in_ranges(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    """Download a file of `size` bytes over several connections, and return whether that worked.

    This runs in a child process, because hf_transfer ignores Ctrl-C, has no timeout and prints signed links.
    """
    max_parallel_failures = CONNECTIONS
    arguments = [url, str(path), CONNECTIONS, RANGE_BYTES, max_parallel_failures, _RETRIES, dict(headers)]
    task = json.dumps([STALL_SECONDS, *arguments]).encode()
    path.unlink(missing_ok=True)  # hf_transfer would keep the end of a longer file.
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD_CODE], input=task, capture_output=True)
    return child.returncode == 0 and path.exists() and path.stat().st_size == size


def in_one_piece(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    """Download a file over one connection, and return whether the server sent it. A full disk raises.

    The download is cut off once it exceeds `size` bytes. The caller checks the content.
    """
    silence_http_logs()
    try:
        with (
            httpx2.stream("GET", url, headers=dict(headers), follow_redirects=True, timeout=30) as response,
            path.open("wb") as file,
        ):
            if not response.is_success:
                return False
            for chunk in response.iter_bytes():
                if file.tell() > size:
                    break
                file.write(chunk)
    except (httpx2.HTTPError, OSError) as error:
        if is_disk_full(error):
            raise
        return False
    return True
