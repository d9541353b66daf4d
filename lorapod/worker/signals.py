"""Stopping a running job on SIGTERM or Ctrl-C. The SDK handles both signals without telling the job."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def stop_on_signals(stop: asyncio.Event) -> Iterator[None]:
    """Set `stop` on either signal, and pass the signal to the SDK once the job has stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    received: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        loop.call_soon_threadsafe(stop.set)

    previous_handlers = {int(number): signal.signal(number, on_signal) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received:
            handler = previous_handlers[received[0]]
            if callable(handler):
                handler(received[0], None)
