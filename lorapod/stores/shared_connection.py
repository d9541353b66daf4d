"""The one child process in which a client runs the store calls of all its jobs, each in a thread of its own.

Only the end of its process can stop a call. So a cancelled call retires the process, and later calls start another.
If that call changes nothing, the others finish first. Otherwise the process is killed at once, and they are sent again.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import pickle
from asyncio.subprocess import Process
from typing import Any

from lorapod.hub.environment import configure_hub
from lorapod.stores.base import StoreLocation
from lorapod.stores.connection import kill, read_reply, start_server
from lorapod.stores.server import SHARED_FLAG

_IDLE_SECONDS = 30  # A process with no call for this long is ended.
_READING_METHODS = ("keys", "read", "links")
_SEND_AGAIN = object()
_ids = itertools.count()


class SharedConnection:
    """One job's use of the shared process. It has the methods of a `StoreConnection`."""

    def __init__(self, location: StoreLocation, name: str) -> None:
        self._folder = (next(_ids), location, name)

    async def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Run a method of the `Store`, and return its result or its error."""
        reply = _SEND_AGAIN
        while reply is _SEND_AGAIN:
            reply = await _holder(asyncio.get_running_loop()).current().call(self._folder, method, arguments)
        return reply

    async def close(self) -> None:
        """Do nothing, as the process serves other jobs too. It ends when it is idle, or with the client."""


class _Server:
    """One child process, and the calls that wait for its replies."""

    def __init__(self, circumstances: object) -> None:
        self.circumstances = circumstances
        self.is_retired = False
        self._process: Process | None = None
        self._unsent: list[bytes] = []  # the calls that were made while it started
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reader = asyncio.create_task(self._read_replies())

    async def call(self, folder: tuple[int, StoreLocation, str], method: str, arguments: tuple[Any, ...]) -> Any:
        loop = asyncio.get_running_loop()
        call_id = next(_ids)
        self._unsent.append(pickle.dumps((call_id, folder, method, arguments)))
        self._replies[call_id] = loop.create_future()
        self._send()
        try:
            return await self._replies[call_id]
        except asyncio.CancelledError:
            self.is_retired = True
            if method not in _READING_METHODS:
                self._end(_SEND_AGAIN)
            raise
        finally:
            del self._replies[call_id]
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = loop.call_later(0 if self.is_retired else _IDLE_SECONDS, self._end_if_idle)

    def retire(self) -> None:
        self.is_retired = True
        self._end_if_idle()

    def _send(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.writelines(self._unsent)
            self._unsent = []

    async def _read_replies(self) -> None:
        try:
            self._process = await start_server(SHARED_FLAG)
            if not self._replies or all(reply.done() for reply in self._replies.values()):
                self._end(_SEND_AGAIN)
            else:
                self._send()
            while True:
                call_id, answer = await read_reply(self._process)
                with contextlib.suppress(KeyError, asyncio.InvalidStateError):  # The call has been cancelled.
                    self._replies[call_id].set_result(answer)
        except Exception as error:
            self.is_retired = True
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
            self._end(None)

    def _end_if_idle(self) -> None:
        if not self._replies:
            self._end(None)

    def _end(self, answer: object) -> None:
        """Kill the process, and give this answer to the calls that still wait."""
        self.is_retired = True
        if self._process:
            kill(self._process)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(answer)


class _Holder:
    """The process that takes new calls. One that was started with other keys or in another folder is replaced."""

    def __init__(self) -> None:
        self._server: _Server | None = None

    def current(self) -> _Server:
        configure_hub()
        circumstances = (dict(os.environ), os.path.realpath(os.curdir))
        if self._server and self._server.circumstances != circumstances:
            self._server.retire()
        if self._server is None or self._server.is_retired:
            self._server = _Server(circumstances)
        return self._server


@functools.cache
def _holder(loop: asyncio.AbstractEventLoop) -> _Holder:
    """Return an event loop's holder. A client has one loop, and a fork of it has another."""
    return _Holder()
