"""Waiting that a cancel cannot cut short, and work that a stop does."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

_T = TypeVar("_T")


class StoppedError(Exception):
    """The worker was told to stop before training began."""


async def uninterrupted(work: Awaitable[_T], on_cancel: Callable[[], None] = lambda: None) -> _T:
    """Finish `work`, then raise any cancel that came meanwhile. RunPod may ask for a stop more than once."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
            on_cancel()
    if cancelled and not task.cancelled():
        raise asyncio.CancelledError from task.exception()
    return task.result()


async def until(stopped: Callable[[], bool], work: Awaitable[_T]) -> _T:
    """Cancel `work`, and raise StoppedError, as soon as `stopped` says so."""
    task = asyncio.ensure_future(work)
    try:
        while not (task.done() or stopped()):
            await asyncio.wait([task], timeout=0.05)
    finally:
        task.cancel()
        await uninterrupted(asyncio.wait([task]))
    if task.cancelled():
        raise StoppedError
    return task.result()
