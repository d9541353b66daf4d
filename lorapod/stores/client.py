"""Asynchronous access to a store, in which every call can be cancelled, has a time limit and is retried.

The calls run in child processes: see `stores/connection.py`, and for a client `stores/shared_connection.py`.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.core.errors import DISK_FULL, JobError
from lorapod.core.redact import Redactor, SignedUrl
from lorapod.core.retries import RetryPolicy, TransientError
from lorapod.stores.base import Files, StoreError, StoreFullError, StoreLocation
from lorapod.stores.connection import StoreConnection
from lorapod.stores.shared_connection import SharedConnection

log = logging.getLogger(__name__)
CALL_SECONDS = 60.0  # the time limit of a call, to which the time for its transfer is added
_SLOWEST_BYTES_PER_SECOND = 1e6  # a slower transfer counts as hung
# The size of a download is not known in advance, so its time limit allows for the largest file of its kind.
_LARGEST_BYTES_BY_SUFFIX = {".checkpoint": 4e9, ".safetensors": 1e9, ".zip": 2e10}
_LARGEST_OTHER_BYTES = 1e6
_OVERHEAD_BYTES_PER_UPLOAD = 1e5
RETRIES = RetryPolicy(first_pause=0.5, longest_pause=20)
Send = Callable[[], Awaitable[Any]]  # makes one try of a call
Fence = Callable[[Send], Awaitable[Any]]  # makes that try, and returns its reply, only while the caller may write


@dataclass
class _StoreCall:
    method: str
    arguments: tuple[Any, ...]
    transfer_bytes: Callable[[], float]
    fence: Fence | None
    deadline: float | None = None  # when to stop retrying; it is set at the first failure


class StoreClient:
    """The methods of `Store`, as coroutines. They raise JobError once a failure has lasted for `retry_seconds`.

    Set `own_disk` when the job has no store and its output folder stands in for one.
    """

    def __init__(
        self,
        location: StoreLocation,
        name: str,
        retry_seconds: float,
        redactor: Redactor | None = None,
        *,
        own_disk: bool = False,
        connection: StoreConnection | SharedConnection | None = None,
    ) -> None:
        self.location = location
        self.job_url = f"{location}/{name}".rstrip("/")
        self.retry_seconds = retry_seconds
        self.min_bytes_per_second = _SLOWEST_BYTES_PER_SECOND
        self.interrupted = False  # a call was cut short, and may have left something to tidy
        self.failure: StoreError | None = None  # set while the latest try has failed
        self.on_outage: Callable[[str], None] | None = None  # called once, with the cause of the next failure
        # Called after each try, with the method, its arguments, and its result or its error.
        self.on_try: Callable[[str, tuple[Any, ...], Any], None] | None = None
        self._redactor = redactor
        self._own_disk = own_disk
        self._connection = connection or StoreConnection(location, name)
        # The Retry-After of one reply holds for every call.
        self._rate_limited_until = 0.0
        self._rate_limit_failure = StoreError("")

    async def prepare(self) -> list[str]:
        return await self._call("prepare")

    async def is_public(self) -> bool:
        return await self._call("is_public")

    async def keys(self, folder: str, *, deep: bool = False) -> list[str]:
        return await self._call("keys", folder, deep)

    async def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        if not keys:
            return {}
        return await self._call("read", keys)

    async def get(self, files: Mapping[str, Path]) -> list[str]:
        if not files:
            return []
        return await self._call("get", files, transfer_bytes=lambda: _download_bytes(files))

    async def put(self, files: Files, outdated: Sequence[str] = (), *, fence: Fence | None = None) -> None:
        await self._call("put", files, outdated, transfer_bytes=lambda: _upload_bytes(files), fence=fence)

    async def links(self, keys: Sequence[str]) -> dict[str, str]:
        urls = await self._call("links", keys)
        return {key: SignedUrl(url) for key, url in urls.items()}

    async def tidy(self) -> None:
        await self._call("tidy")

    async def inventory(self, start: str) -> dict[str, int]:
        return await self._call("inventory", start)

    async def erase(self, keys: Sequence[str]) -> list[str]:
        return await self._call("erase", keys, transfer_bytes=lambda: len(keys) * _OVERHEAD_BYTES_PER_UPLOAD)

    async def close(self) -> None:
        await self._connection.close()

    def error(self, failure: StoreError) -> JobError:
        """Return the error that the user sees for a failed call."""
        if self._own_disk and isinstance(failure, StoreFullError):
            return JobError("disk_full", DISK_FULL)
        if self._own_disk:
            return JobError(
                "invalid_request",
                f"output_path {self.location} cannot be written ({failure.cause}). Choose another folder.",
            )
        fix = failure.fix or "Check that the store can be reached, and send the job again"
        return JobError("store", f"The store {self.location} cannot be used ({failure.cause}). {fix}.")

    async def _call(
        self, method: str, *arguments: Any, transfer_bytes: Callable[[], float] = lambda: 0, fence: Fence | None = None
    ) -> Any:
        call = _StoreCall(method, arguments, transfer_bytes, fence)
        return await RETRIES.call_async(lambda: self._try_once(call))

    async def _try_once(self, call: _StoreCall) -> Any:
        if call.method != "links":  # links are signed locally, so the rate limit does not apply
            await self._wait_for_rate_limit(call)
        started = time.monotonic()
        time_limit = CALL_SECONDS + call.transfer_bytes() / self.min_bytes_per_second
        if call.fence:
            reply = await call.fence(lambda: self._send(call, time_limit))
        else:
            reply = await self._send(call, time_limit)
        if self.on_try:
            self.on_try(call.method, call.arguments, reply)
        if isinstance(reply, JobError):
            raise reply
        if not isinstance(reply, StoreError):
            self.failure = None
            return reply

        self._record_failure(reply)
        if reply.fix:
            raise self.error(reply)
        if call.deadline is None:
            now = time.monotonic()
            has_hung = now - started >= time_limit
            failing_since = started if has_hung else now
            call.deadline = failing_since + self.retry_seconds
        raise TransientError(self.error(reply), retry_after=reply.retry_after, deadline=call.deadline)

    async def _wait_for_rate_limit(self, call: _StoreCall) -> None:
        """Wait until the store takes calls again. Raise at once if that is after the call's deadline."""
        while time.monotonic() < self._rate_limited_until:
            deadline = call.deadline or time.monotonic() + self.retry_seconds
            if self._rate_limited_until > deadline:
                raise self.error(self._rate_limit_failure)
            await asyncio.sleep(self._rate_limited_until - time.monotonic())

    def _record_failure(self, failure: StoreError) -> None:
        failure.cause = (self._redactor or Redactor()).text(failure.cause)
        self.failure = failure
        log.info("A request to the store failed (%s)", failure.cause)
        report_outage = self.on_outage
        if report_outage:
            self.on_outage = None
            report_outage(failure.cause)
        retry_at = time.monotonic() + failure.retry_after
        if retry_at > self._rate_limited_until:
            self._rate_limited_until = retry_at
            self._rate_limit_failure = failure

    async def _send(self, call: _StoreCall, time_limit: float) -> Any:
        """Make one try of a call, and return either its result or its error."""
        try:
            async with asyncio.timeout(time_limit):
                return await self._connection.call(call.method, call.arguments)
        except BaseException as error:
            self.interrupted = True
            if isinstance(error, TimeoutError):
                return StoreError(f"no answer in {time_limit:.0f} seconds")
            if isinstance(error, asyncio.IncompleteReadError):
                return StoreError("the process that connects to the store died")
            raise


def _download_bytes(files: Mapping[str, Path]) -> float:
    return sum(_LARGEST_BYTES_BY_SUFFIX.get(Path(key).suffix, _LARGEST_OTHER_BYTES) for key in files)


def _upload_bytes(files: Files) -> float:
    """Return the size of an upload. Raise OSError for a file that is gone, which no retry would fix."""
    sizes = [len(content) if isinstance(content, bytes) else content.stat().st_size for content in files.values()]
    return sum(sizes) + len(files) * _OVERHEAD_BYTES_PER_UPLOAD
