"""`Client` for asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from lorapod.client.async_calls import AsyncCalls
from lorapod.client.async_job import AsyncJob
from lorapod.client.client import Client, as_generation, generated_result
from lorapod.client.job import Job
from lorapod.client.offer import Offer
from lorapod.core.cancellation import run_uninterrupted
from lorapod.core.results import Result
from lorapod.formats.pod_order import JobAction

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _awaited(
    method: Callable[Concatenate[Client, _P], _T], *, must_end: bool = False, computes: bool = False
) -> Callable[Concatenate["AsyncClient", _P], Coroutine[Any, Any, _T]]:
    """Return a method of `Client` as a coroutine with the same arguments. `AsyncCalls` explains the options."""

    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        bound = functools.partial(method, self._client, *arguments, **options)
        if computes:
            return await self._calls.run_in_turn(bound, must_end=must_end)
        return await self._calls.run(bound, must_end=must_end)

    return call


def _awaited_job(
    method: Callable[Concatenate[Client, _P], Job], *, must_end: bool = False, computes: bool = False
) -> Callable[Concatenate["AsyncClient", _P], Coroutine[Any, Any, AsyncJob]]:
    """Do what `_awaited` does, for a method that returns a job."""
    awaited = _awaited(method, must_end=must_end, computes=computes)

    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *arguments: _P.args, **options: _P.kwargs) -> AsyncJob:
        return AsyncJob(await awaited(self, *arguments, **options), self._calls)

    return call


class AsyncClient:
    """A client with the methods of `Client` as coroutines, none of which blocks the event loop.

    A cancelled `submit` has either recorded and started its job, or done neither. Submitting the offer again returns
    the same job, and `job(offer.name)` finds it. Callbacks such as `confirm` are called in another thread.

    Args:
        home: The folder in which jobs are recorded. The default is `LORAPOD_HOME`.
    """

    def __init__(self, home: Path | str | None = None) -> None:
        self._client = Client(home)
        self._calls = AsyncCalls()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    prepare = _awaited(Client.prepare, computes=True)
    propose = _awaited(Client.propose, computes=True)
    quote = _awaited(Client.quote, computes=True)
    complete = _awaited(Client.complete)
    submit = _awaited_job(Client.submit, must_end=True, computes=True)
    caption = _awaited(Client.caption, must_end=True)
    job = _awaited_job(Client.job)
    handle_webhook = _awaited(Client.handle_webhook, must_end=True)
    delete = _awaited(Client.delete, must_end=True)
    statuses = _awaited(Client.statuses)
    check = _awaited(Client.check)
    plan_deployment = _awaited(Client.plan_deployment)
    deploy = _awaited(Client.deploy, must_end=True)

    @property
    def trouble(self) -> str | None:
        """Why the last search of RunPod for pods failed, or None."""
        return self._client.trouble

    async def generate(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
    ) -> Result:
        """Generate pictures and download them, as `Client.generate` does. Cancelling the task cancels the request."""
        offer = await self.prepare(as_generation(request, endpoint, pod), endpoint=endpoint, pod=pod, out=out)
        try:
            job = await self.submit(offer)
            await job.wait()
            result = await job.fetch()
        except asyncio.CancelledError:
            await run_uninterrupted(self._cancel(offer))
            raise
        return generated_result(offer, result)

    async def find_duplicate(self, offer: Offer) -> AsyncJob | None:
        """Return the job that is identical to the offer, unless that job has stopped, failed or been fetched."""
        job = await self._calls.run(lambda: self._client.find_duplicate(offer))
        return AsyncJob(job, self._calls) if job else None

    async def jobs(self, action: JobAction = "train") -> list[AsyncJob]:
        """Return the jobs of an action that this computer has recorded, oldest first. RunPod is not contacted."""
        return [AsyncJob(job, self._calls) for job in await self._calls.run(lambda: self._client.jobs(action))]

    async def close(self) -> None:
        """Wait for the calls in progress, and close the connections to RunPod. The jobs keep running."""
        await self._calls.finish()
        await self._calls.run(self._client.close)

    async def _cancel(self, offer: Offer) -> None:
        started = await self.find_duplicate(offer)
        if started:
            await started.cancel()
