"""A customer, who runs the client's commands on a laptop: train, watch, pull and cancel."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

from lorapod.client import Client, JobError
from tests.support.simulation.endpoint import ENDPOINT_ID
from tests.support.simulation.kernel import run_blocking
from tests.support.simulation.trainer import MODEL, owner_mark

JOB_NAME = "portrait"  # both customers' jobs have this name
STEPS = 12
_PATIENCE_SECONDS = 3 * 3600  # after the faults have ended, no command may take longer


@dataclasses.dataclass(frozen=True)
class Order:
    """What a customer asks for. With no cap, the client's default applies."""

    customer: str
    where: str
    bucket: str
    max_cost_usd: float | None


class Customer:
    def __init__(self, world, order):
        self.name = order.customer
        self.order = order
        self.mark = owner_mark(self.name)
        self.key = f"runpod-key-of-{self.name}"
        self.store_keys = {"AWS_ACCESS_KEY_ID": "simulated-key-id", "AWS_SECRET_ACCESS_KEY": "simulated-secret"}
        self.laptop = world.laptop(self.name, self.store_keys | {"RUNPOD_API_KEY": self.key})
        self.offer = None
        self.has_forced_cancel = False
        self.job_count = 0  # a `train` after the first job has ended is a second job, with a cap of its own
        self._world = world

    def prepare(self, photos):
        """Return the client's offer for the order."""
        order = self.order
        params = {
            "name": JOB_NAME,
            "dataset_path": str(photos),
            "trigger_word": self.mark,
            "store": f"s3://{order.bucket}",
            "max_cost_usd": order.max_cost_usd,
            "steps": STEPS,
            "save_every": 4,
            "sample_every": 4,
            "sample_prompts": [self.mark],
            "resolution": 64,
            "config": {"device": "cpu"},
        }
        place = {"pod": "H100"} if order.where == "pod" else {"endpoint": ENDPOINT_ID}
        return Client().prepare({"model": MODEL, "params": params}, out=self.laptop.disk / "output", **place)

    async def run(self):
        """Use the client while the faults last, and then see the job to its end."""
        world = self._world
        choose = world.random.choice
        await asyncio.sleep(world.random.uniform(0, choose([1, 60, 200])))
        self.start(self._train)
        for _ in range(choose([0, 1, 2, 3])):
            await asyncio.sleep(world.random.uniform(0, choose([20, 100])))
            self.start(choose([self._train, self._look, self._pull, self._cancel, self._force_cancel, self._resume]))

        await asyncio.sleep(max(0, world.faults.until + 1 - world.now))
        for command in (self._watch, self._pull_for_good):
            await asyncio.wait([self.start(command)], timeout=_PATIENCE_SECONDS)

    def start(self, command):
        """Run a command in a process of its own."""
        process = self._world.loop.new_process(self.laptop, "cli")

        def run_command():
            self._world.note(f"{command.__name__.strip('_')} begins")
            try:
                command()
            except (JobError, OSError) as error:  # the command line prints these
                self._world.note(f"{command.__name__.strip('_')} fails: {error}")

        return self._world.watch(process.start(run_blocking(run_command)))

    def _job(self):
        return Client().job(JOB_NAME)

    def _train(self):
        job = Client().submit(dataclasses.replace(self.offer, warnings=[]))
        if job.wait().state != "failed":
            self._pull()

    def _watch(self):
        status = self._job().wait()
        self._world.note(f"the job is {status.state}: {status.detail}")

    def _resume(self):
        self._job().resume()
        self._watch()

    def _look(self):
        Client().statuses()
        self._job().glimpse()
        self._world.promises.check_files(self)

    def _pull(self, job=None):
        job = job or self._job()
        job.refresh()  # as `lorapod pull` does
        result = job.fetch(self.laptop.disk / "output")
        self._world.promises.check_result(self, result)
        self._world.promises.check_files(self)
        return result

    def _pull_for_good(self):
        """Pull every job, since a customer who sends the request again has more than one."""
        loras = []
        jobs = Client().jobs()
        self.job_count = len(jobs)
        for job in reversed(jobs):
            with contextlib.suppress(JobError):
                loras += [Path(lora["path"]).read_bytes() for lora in self._pull(job)["loras"]]
        self._world.promises.check_last_pull(self, loras)

    def _cancel(self):
        self._job().cancel()

    def _force_cancel(self):
        self.has_forced_cancel = True
        self._job().cancel(force=True)
