"""`Job` for asyncio."""

import asyncio
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from lorapod.client.async_calls import AsyncCalls
from lorapod.client.job import Job, has_ended, is_ready
from lorapod.client.status import Status
from lorapod.client.sync import interrupted_by

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _awaited(
    method: Callable[Concatenate[Job, _P], _T], *, must_end: bool = False
) -> Callable[Concatenate["AsyncJob", _P], Coroutine[Any, Any, _T]]:
    """Return a method of `Job` as a coroutine with the same arguments. `AsyncCalls.run` explains `must_end`."""

    @functools.wraps(method)
    async def call(self: "AsyncJob", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return await self._calls.run(lambda: method(self._job, *arguments, **options), must_end=must_end)

    return call


class AsyncJob:
    """A submitted job, with the methods of `Job` as coroutines. Get one from an `AsyncClient`.

    `status`, `request` and `folder` read the disk, so they are coroutines too. Cancelling a task that follows the job
    or waits for it does not stop the job. Callbacks such as `on_file` are called in another thread.
    """

    def __init__(self, job: Job, calls: AsyncCalls) -> None:
        self.name = job.name
        self.id = job.id
        self.action = job.action
        self.poll_seconds = job.poll_seconds
        self._job = job
        self._calls = calls

    refresh = _awaited(Job.refresh)
    advance = _awaited(Job.advance)
    # A request to end the bill is delivered even if its task is cancelled.
    cancel = _awaited(interrupted_by(None)(Job.cancel), must_end=True)
    interrupt = _awaited(interrupted_by(None)(Job.interrupt), must_end=True)
    delete = _awaited(Job.delete, must_end=True)
    enforce_limits = _awaited(Job.enforce_limits)
    check_resume = _awaited(Job.check_resume)
    resume_problems = _awaited(Job.resume_problems)
    quote_resume = _awaited(Job.quote_resume)
    resume = _awaited(Job.resume, must_end=True)
    start = _awaited(Job.start, must_end=True)
    fetch = _awaited(Job.fetch)
    saves = _awaited(Job.saves)
    compare_saves = _awaited(Job.compare_saves)
    trained = _awaited(Job.trained)
    fetch_saves = _awaited(Job.fetch_saves)
    publish = _awaited(Job.publish)
    recover = _awaited(Job.recover)
    glimpse = _awaited(Job.glimpse)
    log = _awaited(Job.log)
    store = _awaited(Job.store)
    close = _awaited(Job.close)
    remove_stray_pods = _awaited(Job.remove_stray_pods)

    async def status(self) -> Status:
        """Return the status at the last poll by any process. Call `refresh` for the current one."""
        return await self._calls.run(lambda: self._job.status)

    async def request(self) -> dict[str, Any]:
        """Return the request as it was given to `prepare`."""
        return await self._calls.run(lambda: self._job.request)

    async def folder(self) -> Path:
        """Return the folder in which `fetch` puts the job's files by default."""
        return await self._calls.run(lambda: self._job.folder)

    async def follow(self) -> AsyncIterator[Status]:
        """Yield the status after each poll, as `Job.follow` does. No thread is held between polls."""
        while True:
            status = await self.advance()
            yield status
            if status.has_ended:
                return
            await asyncio.sleep(self.poll_seconds)

    async def wait_until_ready(self, timeout: float = math.inf) -> Status:
        """Follow the job until a worker is running it or it has ended. After a TimeoutError, it keeps running."""
        return await self._wait_for(is_ready, timeout)

    async def wait(self, timeout: float = math.inf) -> Status:
        """Follow the job until it has ended, and return its last status. After a TimeoutError, it keeps running."""
        return await self._wait_for(has_ended, timeout)

    async def _wait_for(self, condition: Callable[[Status], bool], timeout: float) -> Status:
        deadline = time.monotonic() + timeout
        async for status in self.follow():
            if condition(status):
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} is still {status.state}.")
        return status
