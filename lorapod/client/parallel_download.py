"""One large file from a link: in parallel ranges through hf_transfer, or else in one piece."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import httpx2

from lorapod.core.errors import is_disk_full

CONNECTIONS, RANGE_BYTES = 16, 4 * 2**20
STALL_SECONDS = 120  # without a finished range; a line that is this slow gains nothing from ranges
_RETRIES = 3
# It imports nothing else, so that it starts at once. The alarm ends it even if its parent has gone.
_CHILD = """
import json, signal, sys
import hf_transfer
seconds, *order = json.load(sys.stdin)
signal.alarm(seconds)
hf_transfer.download(*order, lambda _: signal.alarm(seconds))
"""


def in_ranges(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    """In a process of its own, since hf_transfer hears no Ctrl-C, has no timeout and prints links."""
    order = json.dumps([STALL_SECONDS, url, str(path), CONNECTIONS, RANGE_BYTES, CONNECTIONS, _RETRIES, dict(headers)])
    path.unlink(missing_ok=True)  # it would keep the end of a longer file
    done = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=order.encode(), capture_output=True)
    return done.returncode == 0 and path.exists() and path.stat().st_size == size


def in_one_piece(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    try:
        with httpx2.stream("GET", url, headers=dict(headers), follow_redirects=True, timeout=30) as reply:
            with path.open("wb") as file:
                for chunk in reply.iter_bytes() if reply.is_success else ():
                    if file.tell() > size:
                        break
                    file.write(chunk)
            return reply.is_success
    except (httpx2.HTTPError, OSError) as error:
        if is_disk_full(error):
            raise
        return False
