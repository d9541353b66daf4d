"""The child processes in which one `StoreClient`'s calls run. Their side of the protocol is in `stores/server.py`."""

import asyncio
import contextlib
import copy
import pickle
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from typing import Any, Self

from lorapod.hub.environment import configure_hub
from lorapod.process.standard_streams import OWN_CONSOLE
from lorapod.stores.base import StoreLocation

# Starting a process takes about a second of imports, and most calls end sooner than that.
_WAIT_FOR_BUSY_SECONDS = 0.5


class StoreConnection:
    """A pool of processes for one job's folder. It grows when calls overlap, so none waits behind an upload."""

    def __init__(self, location: StoreLocation, name: str) -> None:
        self._location = location
        self._name = name
        self._processes: list[Process] = []
        self._busy_processes: set[Process] = set()
        self._idle_processes: asyncio.Queue[Process] = asyncio.Queue()

    def for_job(self, name: str) -> Self:
        """Return a connection to another job's folder, which shares this one's processes."""
        other = copy.copy(self)
        other._name = name
        return other

    async def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Run a method of the `Store`, and return its result or its error. A cancel kills the call's process."""
        process = await self._take_process()
        assert process.stdin is not None
        self._busy_processes.add(process)
        try:
            process.stdin.write(pickle.dumps((self._name, method, arguments)))
            reply = await read_reply(process)
        except BaseException:
            kill(process)
            raise
        finally:
            self._busy_processes.remove(process)
        self._idle_processes.put_nowait(process)
        return reply

    async def close(self) -> None:
        for process in self._processes:
            kill(process)
        with contextlib.suppress(TimeoutError):  # a process on a hung volume cannot die
            await asyncio.wait_for(asyncio.gather(*(process.wait() for process in self._processes)), 0.5)

    async def _take_process(self) -> Process:
        if self._busy_processes or not self._idle_processes.empty():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_BUSY_SECONDS):
                    return await self._idle_processes.get()
        return await self._start_process()

    async def _start_process(self) -> Process:
        process = await start_server()
        self._processes.append(process)
        assert process.stdin is not None
        process.stdin.write(pickle.dumps(self._location))
        return process


async def start_server(*flags: str) -> Process:
    configure_hub()
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # a user's file in the current folder must not be imported in place of a library
        "-m",
        "lorapod.stores.server",
        *flags,
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,  # what the libraries print can hold signed links
        creationflags=OWN_CONSOLE,
    )


async def read_reply(process: Process) -> Any:
    assert process.stdout is not None
    length = int.from_bytes(await process.stdout.readexactly(8))
    return pickle.loads(await process.stdout.readexactly(length))


def kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    if process.stdin:
        process.stdin.close()
