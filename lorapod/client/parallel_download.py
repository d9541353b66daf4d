"""Two ways to download one file from a link: in parallel ranges through hf_transfer, or in one piece."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Mapping
from pathlib import Path

import httpx2

from lorapod.client.sync import background_loop, result_of
from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.urls import silence_http_logs
from lorapod.process.task import run_task
from lorapod.sources.ranges import RangesTask, download_ranges

CONNECTIONS = 16
RANGE_BYTES = 4 * 2**20
STALL_SECONDS = 120  # A connection that finishes no range in this time is too slow to gain from ranges.
_ONE_AT_A_TIME = threading.Lock()


def in_ranges(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    """Download a file of `size` bytes over several connections, and return whether that worked.

    This runs in a child process, because hf_transfer ignores Ctrl-C, has no timeout and prints signed links.
    Only one file is downloaded in this way at a time. Several downloads have several connections anyway.
    """
    if not _ONE_AT_A_TIME.acquire(blocking=False):
        return False
    try:
        return _download_in_child(url, headers, path, size)
    finally:
        _ONE_AT_A_TIME.release()


def _download_in_child(url: str, headers: Mapping[str, str], path: Path, size: int) -> bool:
    task = RangesTask(
        url=url,
        headers=dict(headers),
        path=path,
        connections=CONNECTIONS,
        range_bytes=RANGE_BYTES,
        stall_seconds=STALL_SECONDS,
    )
    path.unlink(missing_ok=True)  # hf_transfer would keep the end of a longer file.
    stop = asyncio.Event()
    download = run_task(download_ranges, task, what="The download", code="store", stop=stop)
    future = asyncio.run_coroutine_threadsafe(download, background_loop())
    try:
        result_of(future)
    except JobError:
        return False
    finally:
        # After Ctrl-C, wait until the child is dead, so that the caller can remove the file.
        stop.set()
        concurrent.futures.wait([future])
    return path.exists() and path.stat().st_size == size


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
