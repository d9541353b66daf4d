"""Progress updates to RunPod, one at a time.

The SDK's `progress_update` starts a thread for each call, so its updates overtake each other and the result,
which can leave a finished job IN_PROGRESS. This uses the SDK's sender from one task instead.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from lorapod.core.cancellation import StoppedError, uninterrupted, until
from lorapod.core.settings import LOCAL_JOB_ID

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1.0
_SEND_SECONDS = 30.0
Report = Callable[[dict[str, Any]], None]


@contextlib.asynccontextmanager
async def progress_updates(job: Mapping[str, Any], out_of_time: Callable[[], bool]) -> AsyncIterator[Report]:
    """A newer update replaces one that is still waiting. None is in flight once the block has ended, unless
    waiting for it would make the result late."""
    if not os.environ.get("RUNPOD_WEBHOOK_POST_OUTPUT") or job.get("id", LOCAL_JOB_ID) == LOCAL_JOB_ID:
        yield lambda progress: None
        return
    waiting: list[dict[str, Any]] = []
    closed = asyncio.Event()

    def report(progress: dict[str, Any]) -> None:
        waiting[:] = [progress]

    async def send_all() -> None:
        while not closed.is_set():
            pause = 0.05
            if waiting:
                await _send(job, waiting.pop())
                pause = INTERVAL_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closed.wait(), pause)

    sender = asyncio.create_task(send_all())
    try:
        yield report
    finally:
        closed.set()
        with contextlib.suppress(StoppedError):
            await uninterrupted(until(out_of_time, sender))


async def _send(job: Mapping[str, Any], progress: dict[str, Any]) -> None:
    # Imported here, so that a job that came through no queue does not wait for the SDK.
    from runpod.http_client import AsyncClientSession
    from runpod.serverless.modules.rp_http import send_result

    try:
        async with asyncio.timeout(_SEND_SECONDS), AsyncClientSession() as session:
            await send_result(session, {"status": "IN_PROGRESS", "output": progress}, job)
    except Exception as error:
        log.warning("A progress update was lost: %r", error)
