"""What many jobs share: processes, answers and RunPod's rate limits. `benchmarks.many_jobs` measures their cost."""

import asyncio
import base64
import collections
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lorapod.client import AsyncClient, Client, JobError
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRecord, JobRequests, JobRun
from lorapod.client.store_access import StoreAccess
from lorapod.core import short_cache
from tests.client.fakes import H100
from tests.support import eventually
from tests.support.laptop import steps_in


@pytest.fixture
def started(monkeypatch):
    """The number of processes that the test starts, by their module."""
    counts = collections.Counter()

    class CountedPopen(subprocess.Popen):
        def __init__(self, command, **options):
            counts[command[command.index("-m") + 1] if "-m" in command else command[0]] += 1
            super().__init__(command, **options)

    monkeypatch.setattr(subprocess, "Popen", CountedPopen)
    return counts


def test_twenty_submits_at_once_start_two_processes_and_ask_runpod_once(laptop, started, monkeypatch):
    monkeypatch.setattr(short_cache.Clock, "monotonic", lambda clock: 0)
    laptop.cloud.has_workers = False
    inline = {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path("photos").iterdir()}
    datasets = [{}, {"dataset_path": "https://127.0.0.1/a.zip"}, {"dataset_path": None, "dataset_files": inline}]

    async def submit(client, number):
        request = laptop.request(name=f"n{number}", **datasets[number % 3])
        return await client.submit(await client.prepare(request, endpoint="abc123"))

    async def main():
        async with AsyncClient() as client:
            await asyncio.gather(*(submit(client, number) for number in range(20)))

    asyncio.run(main())
    assert len(laptop.endpoint.accepted) == 20
    assert started == {"lorapod.stores.server": 1, "lorapod.client.guard": 1}
    assert [call for call in laptop.cloud.calls if " /v2/" in call] == [
        "GET /v2/serverless/abc123",
        "GET /v2/catalog/gpus",
    ]
    assert sum(request.method == "PUT" and "probe-" in request.path for request in laptop.store.proxy.seen) == 1


def test_prices_are_read_again_after_a_few_seconds(world):
    client = world.client()

    def price():
        return client.prepare(world.request(), endpoint="abc123").quote["usd_per_hour"]

    before = price()
    world.rest.prices[H100] = 9
    assert price() == before
    world.clock.sleep(short_cache.SECONDS)
    assert price() == 9


def test_the_store_is_checked_before_every_upload_and_a_refusal_is_not_remembered(world):
    client = world.client()
    offers = [client.prepare(world.request(name=name), endpoint="abc123") for name in "ab"]
    world.store.is_down = True
    with pytest.raises(JobError, match="down"):
        client.submit(offers[0])
    world.store.is_down = False
    client.submit(offers[0])
    world.store.files.clear()  # The world's store is one name's folder.

    def refuse(allow_public):
        raise JobError("invalid_request", "Anyone can read the store.")

    world.store.require_private = refuse
    offers[1].files = {"resume/input-photos.zip": Path("photos.zip")}
    with pytest.raises(JobError, match="Anyone can read"):
        client.submit(offers[1])
    assert "resume/input-photos.zip" not in world.store.files


def test_threads_that_submit_one_offer_make_one_job(world):
    client = world.client()
    offer = client.prepare(world.request(name=None), endpoint="abc123")
    with ThreadPoolExecutor(8) as pool:
        ids = {job.id for job in pool.map(client.submit, [offer] * 8)}
    assert len(ids) == len(world.queue.accepted) == 1


@pytest.fixture
def history(world):
    history = JobHistory(Path("laptop").absolute())
    for number in range(1, 41):
        run = JobRun(token="token", sent=0, id=f"run{number}", ended=0)
        fields = {"model": "qwen_image", "where": "endpoint", "out": "out", "state": "finished", "runs": [run]}
        store = StoreAccess(url="hf://me/loras")
        record = JobRecord(name=f"old-{number}", store=store, created=number, began=0, **fields)
        folder = Path("laptop/jobs", f"{number}-{record.name}")
        folder.mkdir(parents=True)
        (folder / "job.json").write_bytes(record.dump())
        (folder / "request.json").write_bytes(JobRequests().dump())
    return history


@pytest.mark.parametrize("name", ["n", None])
def test_a_submit_and_a_lookup_read_no_other_jobs_record(world, history, monkeypatch, name):
    assert history.find(None).path.name == "40-old-40"  # This makes the index.
    read = JobFolder.read
    read_ids = set()
    monkeypatch.setattr(JobFolder, "read", lambda folder: read_ids.add(folder.path.name) or read(folder))

    job = world.submit("endpoint", name=name)
    assert world.submit("endpoint", name=name).id == job.id
    assert {world.client().job(key).id for key in (job.name, job.id, "job1", None)} == {job.id}
    with pytest.raises(JobError, match="no job named"):
        world.client().job("unknown")
    assert read_ids == {job.id}


def test_the_index_follows_the_folders(history):
    folder = history.find("run7")
    record = folder.read()
    record.runs.append(JobRun(token="later", sent=0, id="resumed"))
    folder.write(record)
    assert history.find("resumed").path == folder.path

    index = folder.path.with_name(".index.json")
    shutil.rmtree(folder.path)
    assert history.find("run7") is None
    assert len(json.loads(index.read_text())) == 39

    index.write_text('{"8-old-8": ')
    assert history.find("run8").path.name == "8-old-8"


def test_cancelling_many_jobs_stays_under_runpods_limit(http_world):
    limits = http_world.cloud.rate_limits
    limits.now = http_world.clock.monotonic
    queue = http_world.client().services.queue("abc123")
    for number in range(130):
        queue.cancel(f"job{number}")
    assert (len(http_world.cloud.calls), limits.refused) == (130, 0)


def test_a_client_that_meets_the_limit_waits_as_long_as_it_is_told(http_world):
    limits = http_world.cloud.rate_limits
    limits.now = http_world.clock.monotonic
    for _ in range(2):  # Each client stays under the limit, but together they pass it.
        queue = http_world.client().services.queue("abc123")
        for number in range(55):
            queue.cancel(f"job{number}")
    assert (len(http_world.cloud.calls), limits.refused) == (111, 1)


def test_a_long_retry_after_holds_for_later_calls_of_that_kind_only(http_world):
    cloud = http_world.cloud
    cloud.rate_limits.now = http_world.clock.monotonic
    cloud.rate_limits.rest_per_minute = 1
    rest = http_world.client().services.rest
    rest.pods()
    for _ in range(3):
        with pytest.raises(JobError, match="429"):
            rest.pods()
    assert cloud.rate_limits.refused == 1
    cloud.rate_limits.rest_per_minute = 60
    rest.delete_pod("pod1")
    assert cloud.calls[-1] == "DELETE /v2/pods/pod1"


@pytest.mark.long
def test_deploy_sets_how_many_jobs_train_at_once(laptop):
    client = Client()
    client.deploy(client.plan_deployment(endpoint="abc123", model="flux_dev", max_workers=2))
    laptop.hold_at(3)
    jobs = [laptop.submit("endpoint", name=name) for name in "abc"]
    eventually(lambda: all(laptop.store.checkpoints(name) for name in "ab"), 200)
    assert laptop.endpoint.health()["jobs"] == {"inQueue": 1, "inProgress": 2}

    laptop.let_go()
    for job in jobs:
        assert job.wait(200).state == "finished"
        assert steps_in(job.fetch()["loras"][0]["path"]) == 6
    assert len(laptop.cloud.machines) == 2
