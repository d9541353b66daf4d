"""One run of the simulation: the world that a seed chooses, and the replacement of lorapod's edges."""

import asyncio
import functools
import random
import shutil

import httpx2
import pytest
from PIL import Image

from lorapod.client import job_store
from lorapod.client.guard import guard_job
from lorapod.client.job_folders import JobFolder
from lorapod.client.services import Services
from lorapod.core import log
from lorapod.preflight import dataset
from lorapod.process.detached import DetachedJob
from lorapod.stores import client as store_client
from lorapod.worker import dispatch
from lorapod.worker.readahead import ReadAhead
from tests.support.simulation import system
from tests.support.simulation.customer import Customer, Order
from tests.support.simulation.endpoint import Endpoint
from tests.support.simulation.faults import Faults
from tests.support.simulation.kernel import Machine, VirtualLoop, current_process, run_blocking
from tests.support.simulation.pods import DetachedJobs, Pods
from tests.support.simulation.promises import Promises
from tests.support.simulation.runpod import HttpClient, RunPod
from tests.support.simulation.shortcuts import Shortcuts
from tests.support.simulation.stores import Bucket, BucketConnection
from tests.support.simulation.trainer import MODEL, SimulatedStandby
from tests.support.weights import model_folder

_CUSTOMERS = ("first", "second")
_SETTLE_SECONDS = 600  # how long a machine may still be billed after the customers' last commands
# The jobs are short, so lorapod's waits are shortened in proportion.
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "LORAPOD_IMAGE": "example/lorapod",
    "LORAPOD_SCORE_MODEL": "off",
    "LORAPOD_POLL_SECONDS": "10",
    "LORAPOD_UPLOAD_SECONDS": "15",
    "LORAPOD_MAX_UNSTORED_SECONDS": "60",
}


class Simulation:
    """What all runs in one folder share: the weights, the photos, and the offers, which no fault affects."""

    def __init__(self, folder):
        self.folder = folder
        self.weights = model_folder(folder / "weights", MODEL)
        self.offers = {}
        self._shortcuts = Shortcuts()
        for number, name in enumerate(_CUSTOMERS):
            (folder / name).mkdir()
            Image.new("RGB", (64, 64), (100 * number, 50, 50)).save(folder / name / "photo.png")

    def run(self, seed, world_type=None):
        """Run one seed, and return its world. Its `promises.broken` has the breaches, and its `trace` the events."""
        world = (world_type or World)(self, seed)
        with pytest.MonkeyPatch.context() as patch:
            system.install(patch, world.loop, seed)
            self._shortcuts.install(patch)
            _replace_edges(patch, world)
            try:
                world.loop.run_until_complete(world.run())
            finally:
                world.ended_at = world.now
                broken = list(world.promises.broken)
                world.loop.unwind()
                world.promises.broken = broken
        return world


class World:
    def __init__(self, simulation, seed):
        self.folder = simulation.folder / "machines"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.random = random.Random(seed)
        self.loop = VirtualLoop()
        self.trace = []
        self.ended_at = None
        self._simulation = simulation
        self._commands = []
        choose = self.random.choice

        self._has_skewed_clocks = choose([False, True])
        self.faults = Faults(self, rate=0, until=0)
        self.promises = Promises(self)
        self.runpod = RunPod(self)
        self.endpoint = Endpoint(self, max_workers=choose([1, 2]))
        self.pods = Pods(self)
        bucket_names = choose([("shared", "shared"), ("first-bucket", "second-bucket")])
        self.buckets = {name: Bucket(self, name) for name in bucket_names}
        self.customers = [
            Customer(self, Order(name, choose(["endpoint", "endpoint", "pod"]), bucket, choose([0.3, 1, None])))
            for name, bucket in zip(_CUSTOMERS, bucket_names, strict=True)
        ]

    @property
    def now(self):
        return self.loop.time()

    def note(self, event):
        process = current_process.get()
        who = f"{process.machine.name} ({process.role})" if process else "RunPod"
        if self.ended_at is None:
            self.trace.append(f"{self.now:7.1f} {who}: {event}")

    def watch(self, task):
        """Have the run fail if this command raises."""
        self._commands.append(task)
        return task

    def laptop(self, name, env):
        return self._machine(name, env)

    def rented_machine(self, name, env):
        return self._machine(name, env | {"LORAPOD_PARAM_MODEL_PATH": str(self._simulation.weights)})

    async def run(self):
        for customer in self.customers:
            customer.offer = await self._offer_for(customer)
        await asyncio.sleep(10 - self.now)  # the run must not depend on whether the offers were cached
        choose = self.random.choice
        self.faults = Faults(self, rate=choose([0, 0.005, 0.02, 0.05]), until=choose([150, 300, 600]))
        for customer in self.customers:
            self.note(f"{customer.order}, with a clock that is off by {customer.laptop.clock_skew} s")

        services = [asyncio.create_task(service.run()) for service in (self.endpoint, self.pods)]
        await asyncio.gather(*(customer.run() for customer in self.customers))
        give_up_at = self.now + _SETTLE_SECONDS
        while self.now < give_up_at and self._is_billing():
            await asyncio.sleep(5)
        self.promises.check_end()
        for task in services + self._commands:
            if task.done():
                task.result()

    def _is_billing(self):
        return self.endpoint.is_billing or any(pod.is_billing for pod in self.pods.by_id.values())

    async def _offer_for(self, customer):
        offers = self._simulation.offers
        if customer.order not in offers:
            process = self.loop.new_process(customer.laptop, "cli")
            photos = self._simulation.folder / customer.name
            offers[customer.order] = await process.start(run_blocking(customer.prepare, photos))
        return offers[customer.order]

    def _machine(self, name, env):
        disk = self.folder / name
        disk.mkdir()
        folders = {
            "HOME": str(disk),
            "LORAPOD_WORKSPACE": str(disk / "workspace"),
            "LORAPOD_VOLUME": str(disk / "none"),
        }
        skew = self.random.choice([-600, 0, 600]) if self._has_skewed_clocks else 0
        return Machine(name, disk, _SETTINGS | env | folders, clock_skew=skew)


def _replace_edges(patch, world):
    def start_guard(services, job_folder):
        process = world.loop.new_process(current_process.get().machine, "guard")
        world.watch(process.start(run_blocking(lambda: guard_job(Services(services.home), JobFolder(job_folder)))))

    async def run_task(function, payload, **_):
        return function(payload)

    jobs = DetachedJobs(world.loop)
    patch.setattr(DetachedJob, "start", lambda detached, job, **_: jobs.start(detached, job))
    patch.setattr(DetachedJob, "is_alive", lambda detached: jobs.is_alive(detached))
    patch.setattr(DetachedJob, "signal", lambda detached, number: jobs.signal(detached, number))
    patch.setattr(Services, "start_guard", start_guard)
    patch.setattr(httpx2, "Client", functools.partial(HttpClient, world))
    patch.setattr(store_client, "StoreConnection", functools.partial(BucketConnection, world))
    patch.setattr(job_store, "SharedConnection", functools.partial(BucketConnection, world))
    patch.setattr(dispatch, "Standby", functools.partial(SimulatedStandby, world))
    patch.setattr(dataset, "run_task", run_task)
    patch.setattr(ReadAhead, "start", lambda read_ahead, find_parts: None)
    patch.setattr(log, "configure", lambda: None)
