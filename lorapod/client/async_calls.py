"""Awaiting the client's blocking calls. Each has a thread for as long as it runs, so none waits behind one that hangs.

Cancelling a call's task does to it what Ctrl-C does, from which the client always recovers.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from lorapod.client.sync import interrupted_by
from lorapod.core.cancellation import run_uninterrupted

_T = TypeVar("_T")
_PLACES = 8  # More threads that compute would gain nothing, and would slow the caller's event loop down.
_PLACE_SECONDS = 3  # A call that takes longer is probably waiting for the network, and gives its place to the next.


class AsyncCalls:
    """The calls of one `AsyncClient` and its jobs."""

    def __init__(self) -> None:
        self._running: set[asyncio.Future[Any]] = set()
        self._queues: dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, asyncio.Lock]] = {}

    async def run(self, call: Callable[[], _T], *, must_end: bool = False) -> _T:
        """Return the call's result. With `must_end`, a cancellation is raised only once its thread has ended."""
        interrupt = threading.Event()
        ending = asyncio.wrap_future(_start_thread(call, interrupt))
        self._running.add(ending)
        ending.add_done_callback(self._running.discard)
        try:
            await asyncio.shield(ending)
        except asyncio.CancelledError:
            interrupt.set()
            if must_end:
                await run_uninterrupted(ending)
            raise
        return ending.result().pop().result()

    async def run_in_turn(self, call: Callable[[], _T], *, must_end: bool = False) -> _T:
        """Do what `run` does, for a call that computes. Only a few such calls start at a time.

        Those that `must_end` go first. They are submits, whose offers would otherwise pile up in memory.
        """
        loop = asyncio.get_running_loop()
        places, entrance = self._queues.setdefault(loop, (asyncio.Semaphore(_PLACES), asyncio.Lock()))
        async with contextlib.nullcontext() if must_end else entrance:  # Only one other call waits for a place.
            await places.acquire()
        place = loop.create_future()
        place.add_done_callback(lambda _: places.release())
        timer = loop.call_later(_PLACE_SECONDS, place.cancel)
        try:
            return await self.run(call, must_end=must_end)
        finally:
            timer.cancel()
            place.cancel()

    async def finish(self) -> None:
        """Wait for the calls that are running, which include those of cancelled tasks."""
        loop = asyncio.get_running_loop()
        await asyncio.shield(asyncio.gather(*(call for call in list(self._running) if call.get_loop() is loop)))


def _start_thread(call: Callable[[], _T], interrupt: threading.Event) -> Future[list[Future[_T]]]:
    """Return a future of the call's outcome. That is a future too, since an event loop stops at a KeyboardInterrupt.

    Pop the outcome from its list. An error would otherwise be in a cycle with its traceback, which would keep the
    caller's offer, and its copy of the dataset, until the garbage collector runs.
    """
    ending: Future[list[Future[_T]]] = Future()
    ending.set_running_or_notify_cancel()

    def run() -> None:
        outcome: list[Future[_T]] = [Future()]
        try:
            with interrupted_by(interrupt):
                outcome[0].set_result(call())
        except BaseException as error:
            outcome[0].set_exception(error)
        ending.set_result(outcome)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="lorapod-call", daemon=True).start()
    return ending
