"""Running the worker's asynchronous code from plain calls, in any thread, and also in a notebook's own loop."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lorapod", daemon=True).start()
    return loop


def wait(work: Coroutine[Any, Any, _T]) -> _T:
    """Ctrl-C cancels it."""
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
