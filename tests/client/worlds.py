"""Everything outside the client, with the test in the role of the worker. No process is started."""

import abc
from pathlib import Path

from lorapod.client import Client
from lorapod.client.drivers.pod import order_of
from lorapod.client.guard import guard_job
from lorapod.client.job_folders import JobFolder
from lorapod.client.services import Services
from lorapod.formats.pod_order import VARIABLE, PodOrder, PodOutcome, RecoveredSave, progress_line
from lorapod.formats.request_digest import PROGRESS_KEY, request_digest
from tests.client.fakes import STEPS, FakeClock, FakeQueue, FakeRest, FakeStore
from tests.support.laptop import WHERE, steps_in, train_command


class HttpServices(Services):
    """Services with a world's clock and store, which reach RunPod over HTTP and start no guard."""

    def __init__(self, home, world):
        super().__init__(home, world.clock)
        self._world = world

    def open_store(self, access, job_name):
        return self._world.store

    def start_guard(self, job_folder):
        self._world.guarded_folders.append(job_folder)


class FakeServices(HttpServices):
    """Services whose RunPod is in memory too."""

    @property
    def rest(self):
        return self._world.rest

    def queue(self, endpoint):
        return self._world.queue


class World(abc.ABC):
    """A store and a clock in memory. Its jobs are named "n" and have 6 steps."""

    def __init__(self):
        self.clock = FakeClock()
        self.store = FakeStore(self.clock)
        self.guarded_folders = []

    @abc.abstractmethod
    def services(self, home):
        """Return the services of a client in this world."""

    @abc.abstractmethod
    def order(self, pod_id):
        """Return the order that a pod was created with."""

    def client(self, computer="laptop"):
        home = Path(computer).absolute()
        client = Client(home)
        client.services = self.services(home)
        return client

    def request(self, runpod=None, **params):
        # The model is not gated and the dataset is on the worker's volume, so preparing the job contacts no one.
        usual_params = {"name": "n", "steps": STEPS, "dataset_path": "/runpod-volume/data", "store": "hf://me/loras"}
        return {"model": "qwen_image", "params": usual_params | params, "runpod": runpod}

    def prepare(self, where, runpod=None, **params):
        place = {"pod": "auto"} if "gpu" in (runpod or {}) else WHERE[where]
        return self.client().prepare(self.request(runpod, **params), **place)

    def submit(self, where, runpod=None, **params):
        return self.client().submit(self.prepare(where, runpod, **params))

    def train_command(self, where, runpod=None, **params):
        return train_command(self.request(runpod, **params), where)

    def poll_after(self, seconds, job):
        self.clock.sleep(seconds)
        return job.advance()

    def run_guard(self):
        guard_job(self.client().services, JobFolder(self.guarded_folders[-1]))

    def pod_finishes(self, pod_id):
        self.pod_returns(pod_id, STEPS, "completed")

    def pod_returns(self, pod_id, step, stop_reason):
        result = self.store.save(self.order(pod_id).run, step, stop_reason=stop_reason)
        self.pod_stores_outcome(pod_id, result)

    def pod_stores_outcome(self, pod_id, result, reason=None):
        """Store the pod's outcome. Removing the pod is left to the client."""
        outcome = PodOutcome(result=result, reason=reason, ended=self.clock.now())
        self.store.put({self.order(pod_id).outcome_key: outcome.dump()})


class FakeWorld(World):
    """A world whose RunPod is in memory, for tests of decisions."""

    def __init__(self):
        super().__init__()
        self.rest = FakeRest()
        self.queue = FakeQueue()

    def services(self, home):
        return FakeServices(home, self)

    def order(self, pod_id):
        return order_of(self.rest.pods_left[pod_id])

    def pod_prints(self, pod_id, line):
        self.rest.logs.setdefault(pod_id, []).append((str(self.clock.now()), line))

    def pod_reaches(self, pod_id, step, **progress):
        self.pod_prints(pod_id, progress_line({"phase": "training", "step": step} | progress))

    def pod_saves(self, pod_id, step):
        self.pod_reaches(pod_id, step)
        self.store.save(self.order(pod_id).run, step)

    def pod_recovers(self, pod_id, step, *, stores_outcome=True, best_step=None):
        """Upload a save from the pod's volume and remove the pod, as a restarted pod does."""
        order = self.order(pod_id)
        volume = FakeStore(self.clock)
        volume.save(order.run, step)
        save = volume.attempts()[0].save
        if best_step:
            volume.save(order.run, best_step)
            save.picks = volume.attempts()[0].save.loras
        self.store.put({order.recovered_folder + key: content for key, content in volume.files.items()})
        self.store.put({order.recovered_key: RecoveredSave(save=save).dump()})
        if stores_outcome:
            self.pod_stores_outcome(pod_id, None, "terminated")
        self.rest.delete_pod(pod_id)

    def endpoint_returns(self, job_id, step, stop_reason):
        request = self.queue.accepted[int(job_id.removeprefix("job")) - 1]["input"]
        result = self.store.save(job_id, step, stop_reason=stop_reason, progress=_progress_for(request))
        self.queue.jobs[job_id] = {"status": "COMPLETED", "output": result}


class HttpWorld(World):
    """A world with the stand-in for RunPod's HTTP APIs, for tests of request bodies, keys and retries."""

    def __init__(self, cloud):
        super().__init__()
        cloud.has_workers = False
        self.cloud = cloud
        self.endpoint = cloud.add_endpoint("abc123", env={"HF_TOKEN": "token"})

    def services(self, home):
        return HttpServices(home, self)

    def order(self, pod_id):
        return PodOrder.model_validate_json(self.cloud.pods[pod_id].body["env"][VARIABLE])

    def only_pod(self):
        (pod,) = self.cloud.pods.values()
        return pod

    def endpoint_finishes(self):
        """Take the next job from the queue, and return its result as a worker does."""
        with self.cloud.lock:
            job = self.endpoint.take()
            result = self.store.save(job["id"], STEPS, stop_reason="completed", progress=_progress_for(job["input"]))
            self.endpoint.done(job["id"], {"output": result})


def _progress_for(request):
    return {PROGRESS_KEY: request_digest(request)}


def running_job(world, runpod=None, **params):
    """Submit a job whose pod has saved step 2, and has been seen doing so."""
    job = world.submit("pod", runpod, **params)
    world.pod_saves("pod1", 2)
    assert job.advance().state == "running"
    return job


def wait_for_state(job, state):
    return next(status for status in job.follow() if status.state == state)


def fetch_finished(job):
    """Wait for the job to finish, check that its LoRA has all of the steps, and return its result."""
    status = job.wait(600)
    assert status.state == "finished", status.detail
    result = job.fetch()
    assert steps_in(result["loras"][0]["path"]) == STEPS
    return result
