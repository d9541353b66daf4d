"""`AsyncClient` and `AsyncJob`, over the same in-memory world as the blocking client."""

import asyncio
import inspect
import threading

import pytest

from lorapod.client import AsyncClient, AsyncJob, Client, Job, JobError
from lorapod.client.sync import wait
from tests.client.fakes import STEPS, FakeStore
from tests.client.worlds import FakeServices
from tests.support.laptop import steps_in


@pytest.fixture
def client(world, monkeypatch):
    monkeypatch.setenv("LORAPOD_POLL_SECONDS", "0.01")
    return AsyncClient()


async def submit(client, world, **params):
    return await client.submit(await client.prepare(world.request(**params), endpoint="abc123"))


def call_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lorapod-call"]


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Job, AsyncJob)])
def test_every_public_method_has_a_coroutine_with_the_same_parameters(blocking, awaited):
    methods = {name: method for name, method in inspect.getmembers(blocking, inspect.isfunction) if name[0] != "_"}
    assert len(methods) > 10
    for name, method in methods.items():
        twin = getattr(awaited, name)
        assert inspect.iscoroutinefunction(twin) or inspect.isasyncgenfunction(twin), name
        assert inspect.signature(twin).parameters == inspect.signature(method).parameters, name


def test_a_job_is_submitted_followed_and_fetched(client, world):
    async def main():
        job = await submit(client, world)
        states = []
        async for status in job.follow():
            states.append(status.state)
            world.clock.sleep(1)
            if len(states) == 1:
                world.endpoint_returns("job1", STEPS, "completed")
        assert states == ["queued", "finished"]
        assert (await (await client.job("n")).status()).state == "finished"
        return await job.fetch()

    assert steps_in(asyncio.run(main())["loras"][0]["path"]) == STEPS


def test_errors_and_timeouts_are_raised_and_leave_the_job_running(client, world):
    async def main():
        with pytest.raises(JobError, match="no jobs yet"):
            await client.job("n")
        job = await submit(client, world)
        with pytest.raises(TimeoutError, match="still queued"):
            await job.wait(0)

    asyncio.run(main())
    assert world.queue.jobs["job1"]["status"] == "IN_QUEUE"


def test_jobs_that_are_followed_hold_no_thread_between_polls(client, world, monkeypatch):
    stores = {f"n{number}": FakeStore(world.clock) for number in range(12)}  # The world's store is one name's folder.
    monkeypatch.setattr(FakeServices, "open_store", lambda services, access, name: stores[name])

    async def main():
        jobs = await asyncio.gather(*(submit(client, world, name=name) for name in stores))
        followers = [job.follow() for job in jobs]
        for job in jobs:
            job.poll_seconds = 3600
        await asyncio.gather(*map(anext, followers))
        sleepers = [asyncio.ensure_future(anext(follower)) for follower in followers]
        await asyncio.sleep(0)
        for thread in call_threads():
            thread.join()
        assert not call_threads()
        assert not any(sleeper.done() for sleeper in sleepers)

    asyncio.run(main())
    assert len(world.queue.accepted) == 12


def test_a_submit_that_is_cancelled_while_runpod_answers_keeps_its_job(client, world):
    has_sent, may_answer = threading.Event(), threading.Event()
    run = world.queue.run

    def run_slowly(body):
        has_sent.set()
        may_answer.wait()
        return run(body)

    world.queue.run = run_slowly

    async def main():
        offer = await client.prepare(world.request(), endpoint="abc123")
        submitting = asyncio.create_task(client.submit(offer))
        await asyncio.to_thread(has_sent.wait)  # So the loop runs while the call blocks.
        for _ in range(2):
            submitting.cancel()
            await asyncio.sleep(0)
        assert not submitting.done()
        may_answer.set()
        with pytest.raises(asyncio.CancelledError):
            await submitting
        assert (await (await client.job("n")).status()).runpod_id == "job1"
        await client.submit(offer)

    asyncio.run(main())
    assert len(world.queue.accepted) == len(world.guarded_folders) == 1


def test_a_submit_that_waits_for_a_hung_store_can_be_cancelled_and_starts_nothing(client, world):
    hangs = threading.Event()

    def hang():
        hangs.set()
        wait(asyncio.Event().wait())

    async def main():
        offer = await client.prepare(world.request(), endpoint="abc123")
        world.store.check_access = hang
        submitting = asyncio.create_task(client.submit(offer))
        await asyncio.to_thread(hangs.wait)
        submitting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await submitting
        assert await client.jobs() == []

    asyncio.run(main())
    assert world.queue.accepted == []


def test_cancelling_generate_cancels_its_request(client, world):
    async def main():
        request = {"model": "qwen_image", "params": {"prompts": ["a cat"], "store": "hf://me/loras"}}
        generating = asyncio.create_task(client.generate(request, endpoint="abc123"))
        while not (world.queue.jobs or generating.done()):
            await asyncio.sleep(0.01)
        generating.cancel()
        with pytest.raises(asyncio.CancelledError):
            await generating

    asyncio.run(main())
    assert world.queue.jobs["job1"]["status"] == "CANCELLED"


def test_a_job_outlives_the_clients_block(http_world):
    async def main():
        async with AsyncClient() as client:
            job = await submit(client, http_world)
        http_world.endpoint_finishes()
        return await job.wait()

    assert asyncio.run(main()).state == "finished"
