"""A world whose customers are apps. Their stateless servers take webhooks, send the job again, and cancel it."""

import asyncio
import dataclasses
import itertools

from lorapod.client import Client
from tests.support.simulation.customer import JOB_NAME, Customer, Order
from tests.support.simulation.endpoint import ENDPOINT_ID
from tests.support.simulation.scenario import World
from tests.support.simulation.stores import Bucket


class App(Customer):
    def __init__(self, world, order):
        super().__init__(world, order)
        self.deliveries = 0
        self._numbers = itertools.count()
        self._site = {"endpoint": ENDPOINT_ID, "store": f"s3://{order.bucket}"}

    async def run(self):
        world = self._world
        await asyncio.wait([self.start(self._submit), self.start(self._submit)], timeout=20)  # One may be killed.
        delivered = set()
        while world.now < world.faults.until or any(run.is_open for run in self.runs):
            await asyncio.sleep(2)
            for run in self.runs:
                if run.is_open and run.executed_seconds > 10 and len(self.runs) < 4 and world.random.random() < 0.1:
                    run.reply = {"status": "TIMED_OUT", "executionTime": 1000 * run.executed_seconds}
                if not run.is_open and run.id not in delivered:
                    delivered.add(run.id)
                    self._deliver_twice(run)
            if world.now < world.faults.until and world.random.random() < 0.003:
                self.start(self._cancel_elsewhere)
        for command in (self._watch_elsewhere, self._pull_for_good):
            await asyncio.wait([self.start(command)], timeout=3 * 3600)

    @property
    def runs(self):
        return [run for run in self._world.endpoint.jobs.values() if run.customer is self]

    def _server(self):
        return Client(self.laptop.disk / f"server{next(self._numbers)}")

    def _deliver_twice(self, run):
        def handle_webhook():
            self._server().handle_webhook({"id": run.id, "input": run.body["input"]}, **self._site)
            self.deliveries += 1

        self.start(handle_webhook)
        self.start(handle_webhook)

    def _submit(self):
        self._server().submit(dataclasses.replace(self.offer, warnings=[]))

    def _cancel_elsewhere(self):
        self._server().job(JOB_NAME, **self._site).cancel()

    def _watch_elsewhere(self):
        Client().job(JOB_NAME, **self._site).wait()


class AppWorld(World):
    def __init__(self, simulation, seed):
        super().__init__(simulation, seed)
        self.buckets = {f"{name}-bucket": Bucket(self, f"{name}-bucket") for name in ("first", "second")}
        for customer in self.customers:
            customer.laptop.disk.rmdir()
        self.customers = [App(self, Order(name, "endpoint", f"{name}-bucket", 1)) for name in ("first", "second")]
