"""A bridge from blocking calls to the asynchronous code that the client shares with the worker.

The coroutines run in a thread of their own, so the bridge works from any thread, and also in a notebook that already
runs an event loop.

A blocking call that `AsyncClient` runs can be interrupted as by Ctrl-C, where it waits for that code or sleeps.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from lorapod.core.clock import Clock

_T = TypeVar("_T")
_WAKE_SECONDS = 0.1
_LOCK = threading.RLock()  # The garbage collector may close a store in the thread that holds it.
_interrupt: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("interrupt", default=None)


@contextlib.contextmanager
def interrupted_by(interrupt: threading.Event | None) -> Iterator[None]:
    """Have this block's waits raise one KeyboardInterrupt once the event is set. With None, they raise none."""
    token = _interrupt.set(interrupt)
    try:
        yield
    finally:
        _interrupt.reset(token)


class InterruptibleClock(Clock):
    """The real time, with a sleep that `interrupted_by` can end."""

    def sleep(self, seconds: float) -> None:
        interrupt = _interrupt.get()
        if interrupt is None:
            super().sleep(seconds)
        else:
            interrupt.wait(seconds)
            _raise_if_interrupted()


def _raise_if_interrupted() -> None:
    interrupt = _interrupt.get()
    if interrupt and interrupt.is_set():
        interrupt.clear()  # The caller may wait again while it cleans up.
        raise KeyboardInterrupt


def background_loop() -> asyncio.AbstractEventLoop:
    """Return the client's one event loop. Its thread is started on the first call."""
    with _LOCK:  # `functools.cache` alone lets each of several first callers make a loop of its own.
        return _start_loop()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":  # A notebook makes the default a kind of loop that cannot start processes.
        loop = asyncio.ProactorEventLoop()
    else:
        loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lorapod", daemon=True).start()
    return loop


if sys.platform != "win32":  # A web server's forks do not inherit the loop's thread.
    os.register_at_fork(after_in_child=_start_loop.cache_clear)


def wait(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine on the background loop, and return its result. Ctrl-C cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, background_loop())
    try:
        return result_of(future)
    finally:
        future.cancel()


def result_of(future: Future[_T]) -> _T:
    """Wait for a future's result. The wait has breaks, because Ctrl-C does not interrupt it on Windows."""
    while not future.done():
        _raise_if_interrupted()
        with contextlib.suppress(TimeoutError):
            future.exception(_WAKE_SECONDS)  # Unlike `result`, this raises no TimeoutError of the coroutine's own.
    return future.result()
