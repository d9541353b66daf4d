"""Waiting that a cancel cannot cut short."""

import asyncio
from collections.abc import Awaitable


async def uninterrupted(work: Awaitable[None]) -> None:
    """Finish `work`, then raise any cancel that came meanwhile. RunPod may ask for a stop more than once."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError
