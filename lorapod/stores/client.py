"""A store as the worker uses it: every call can be cancelled, has a time limit, and is tried again."""

import asyncio
import contextlib
import logging
import pickle
import random
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lorapod.core.errors import DISK_FULL, JobError
from lorapod.core.redact import Link, Redactor
from lorapod.process.subtask import tune_hub
from lorapod.stores.base import FULL, Files, StoreError, StoreLocation

log = logging.getLogger(__name__)
CALL_SECONDS = 60.0
_SLOWEST_BYTES_PER_SECOND = 1e6  # a transfer that is slower counts as hung
_LARGEST = {".checkpoint": 4e9, ".safetensors": 1e9, ".zip": 2e10}  # allowed for in a download, whose size is not known
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 20.0


class StoreClient:
    """The methods are those of `Store`. They raise JobError once a failure has lasted for `patience` seconds."""

    def __init__(
        self,
        place: StoreLocation,
        name: str,
        patience: float,
        redactor: Redactor | None = None,
        *,
        own_disk: bool = False,
    ) -> None:
        """`own_disk` is for an output folder that stands in for a store."""
        self.place, self.patience = place, patience
        self._redactor, self._own_disk = redactor or Redactor(), own_disk
        self.slowest = _SLOWEST_BYTES_PER_SECOND
        self.interrupted = False  # a call was cut short, and may have left something to tidy
        self.location = f"{place}/{name}".rstrip("/")
        self.failure: StoreError | None = None  # of the latest try, if it failed
        self.on_outage: Callable[[str], None] | None = None  # is told of the next failure, once
        self._name = name
        self._idle: list[Process] = []
        self._started: list[Process] = []
        self._not_before, self._busy = 0.0, StoreError("")  # one reply's Retry-After holds for every call

    async def prepare(self) -> list[str]:
        return await self._call("prepare")

    async def keys(self, folder: str, *, deep: bool = False) -> list[str]:
        return await self._call("keys", folder, deep)

    async def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        return await self._call("read", keys) if keys else {}

    async def get(self, files: Mapping[str, Path]) -> list[str]:
        return (
            await self._call("get", files, size=lambda: sum(_LARGEST.get(Path(key).suffix, 1e6) for key in files))
            if files
            else []
        )

    async def put(self, files: Files, outdated: Sequence[str] = ()) -> None:
        await self._call("put", files, outdated, size=lambda: _size_of(files) + len(files) * 1e5)

    async def links(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: Link(url) for key, url in (await self._call("links", keys)).items()}

    async def tidy(self) -> None:
        await self._call("tidy")

    async def close(self) -> None:
        for process in self._started:
            _kill(process)
        with contextlib.suppress(TimeoutError):  # a process on a hung volume cannot die
            await asyncio.wait_for(asyncio.gather(*(process.wait() for process in self._started)), 0.5)

    def error(self, failure: StoreError) -> JobError:
        if self._own_disk and failure.fix == FULL:
            return JobError("disk_full", DISK_FULL)
        if self._own_disk:
            return JobError(
                "invalid_request", f"output_path {self.place} cannot be written ({failure.cause}): choose another."
            )
        fix = failure.fix or "check that it can be reached, and send the job again"
        return JobError("store", f"The store {self.place} cannot be used ({failure.cause}): {fix}.")

    async def _call(self, method: str, *arguments: Any, size: Callable[[], float] = lambda: 0) -> Any:
        pause, give_up = _FIRST_PAUSE, None
        while True:
            while method != "links" and (wait := self._not_before - time.monotonic()) > 0:  # links are made here
                if self._not_before > (give_up or time.monotonic() + self.patience):
                    raise self.error(self._busy)
                await asyncio.sleep(wait)
            started, seconds = time.monotonic(), CALL_SECONDS + size() / self.slowest
            reply = await self._try((method, arguments), seconds)
            if isinstance(reply, JobError):
                raise reply
            if not isinstance(reply, StoreError):
                self.failure = None
                return reply
            reply.cause = self._redactor.text(reply.cause)
            self.failure, now = reply, time.monotonic()
            log.info("The store failed (%s)", reply.cause)
            if report := self.on_outage:
                self.on_outage = None
                report(reply.cause)
            give_up = give_up or (started if now - started >= seconds else now) + self.patience
            if now + reply.retry_after > self._not_before:
                self._not_before, self._busy = now + reply.retry_after, reply
            if reply.fix or now >= give_up:
                raise self.error(reply)
            await asyncio.sleep(min(pause * random.uniform(0.75, 1.25), give_up - now))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _try(self, call: tuple[str, Any], seconds: float) -> Any:
        """Calls that overlap each get a process, so that a small one never waits behind an upload."""
        process = self._idle.pop() if self._idle else await self._start()
        assert process.stdin is not None and process.stdout is not None
        try:
            async with asyncio.timeout(seconds):
                process.stdin.write(pickle.dumps(call))
                length = int.from_bytes(await process.stdout.readexactly(8))
                reply = pickle.loads(await process.stdout.readexactly(length))
        except BaseException as error:
            _kill(process)
            self.interrupted = True
            if isinstance(error, TimeoutError):
                return StoreError(f"no answer in {seconds:.0f} seconds")
            if isinstance(error, asyncio.IncompleteReadError):
                return StoreError("the process that talks to it died")
            raise
        self._idle.append(process)
        return reply

    async def _start(self) -> Process:
        tune_hub()
        # The libraries' own output can hold signed links.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "lorapod.stores.server"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
        )
        self._started.append(process)
        assert process.stdin is not None
        process.stdin.write(pickle.dumps((self.place, self._name)))
        return process


def _size_of(files: Files) -> int:
    """Raises for a file that has gone, which no retry would mend."""
    return sum(len(content) if isinstance(content, bytes) else content.stat().st_size for content in files.values())


def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    if process.stdin:
        process.stdin.close()
