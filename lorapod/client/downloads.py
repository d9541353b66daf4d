"""One large file from a link: in parallel ranges through hf_transfer, or else in one piece."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import httpx2

from lorapod.errors import is_disk_full

CONNECTIONS, RANGE_BYTES = 16, 4 * 2**20
_SLOWEST_BYTES_PER_SECOND = 20e3
_RETRIES = 3


def in_ranges(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    """In a process of its own, since hf_transfer hears no Ctrl-C, has no timeout and prints links."""
    order = json.dumps([url, str(path), dict(headers)]).encode()
    try:
        command = [sys.executable, "-P", __file__]
        done = subprocess.run(command, input=order, capture_output=True, timeout=60 + size / _SLOWEST_BYTES_PER_SECOND)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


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


if __name__ == "__main__":
    import hf_transfer

    link, name, sent = json.load(sys.stdin)
    hf_transfer.download(link, name, CONNECTIONS, RANGE_BYTES, _RETRIES, _RETRIES, sent)
