"""Helpers that shield a task from cancellation, or cancel it when the worker is told to stop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

_T = TypeVar("_T")
_POLL_SECONDS = 0.05


class StoppedError(Exception):
    """The worker was told to stop before training began."""


async def run_uninterrupted(work: Awaitable[_T], on_cancel: Callable[[], None] = lambda: None) -> _T:
    """Run `work` to its end even if the caller is cancelled, and only then raise the cancellation.

    RunPod may cancel a job more than once. `on_cancel` is called each time.
    """
    task = asyncio.ensure_future(work)
    was_cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            was_cancelled = True
            on_cancel()
    if was_cancelled and not task.cancelled():
        raise asyncio.CancelledError from task.exception()
    return task.result()


async def run_until_stopped(stopped: Callable[[], bool], work: Awaitable[_T]) -> _T:
    """Run `work`, but cancel it and raise StoppedError as soon as `stopped()` is true."""
    task = asyncio.ensure_future(work)
    try:
        while not (task.done() or stopped()):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
    finally:
        task.cancel()
        await run_uninterrupted(asyncio.wait([task]))  # lets the task clean up
    if task.cancelled():
        raise StoppedError
    return task.result()
