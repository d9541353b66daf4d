import asyncio
import itertools
import json

import pytest

import rp_handler
from lorapod.worker.dispatch import Worker
from tests.support import eventually
from tests.support.handler import send
from tests.support.media import photos
from tests.support.quick import held_at, quick_trainer
from tests.support.weights import model_folder


class Jobs:
    """A sender of jobs named "n", on a quick stand-in for the trainer. Each goes to a new worker with an empty disk."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch
        self._disks = itertools.count()
        for name, value in quick_trainer(folder).items():
            monkeypatch.setenv(name, value)
        self.params = {
            "name": "n",
            "dataset_path": str(photos(folder / "data")),
            "model_path": str(model_folder(folder / "model", "flux_dev")),
            "resolution": 64,
            "steps": 6,
            "save_every": 2,
            "sample_every": 500,
            "sample_prompts": ["a cat"],
            "config": {"device": "cpu"},
        }

    @property
    def launches(self):
        """Count how often the trainer has started."""
        return len((self._folder / "launches").read_text())

    def request(self, store=None, does="", same_worker=False, **params):
        """Return a request, and set up the worker for it. `does` is Python that the trainer runs before each step."""
        self._monkeypatch.setenv("EACH_STEP", does)
        if not same_worker:
            self.disk = self._folder / f"disk{next(self._disks)}"
            self._monkeypatch.setenv("LORAPOD_WORKSPACE", str(self.disk))
        return {"model": "flux_dev", "params": self.params | {"store": getattr(store, "url", store)} | params}

    def __call__(self, store=None, job=None, **params):
        """Send a job and return its result. `job` has further arguments for `send`."""
        return send(self.request(store, **params), **(job or {}))

    def start(self, store=None, **params):
        """Start a job in the running event loop, and return its task."""
        job = {"id": "job", "input": self.request(store, **params)}
        return asyncio.create_task(Worker(rp_handler.ACTIONS).handle(job))

    def unfinished(self, store, at=4, **params):
        """Run a job whose trainer fails after step `at`, and return its result."""
        result = self(store, does=f"if step == {at}: raise JobError('gpu', 'It broke.')", **params)
        assert result["code"] == "gpu", result
        return result

    @staticmethod
    def attempts(store):
        """Return the attempts' records in the store, oldest first."""
        keys = [key for key in store.versions() if key.startswith("resume/attempt-")]
        return sorted((json.loads(store.read(key)) for key in keys), key=lambda attempt: attempt["updated"])

    held_at = staticmethod(held_at)

    @staticmethod
    async def until(condition):
        return await asyncio.to_thread(eventually, condition)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    return Jobs(tmp_path, monkeypatch)


@pytest.fixture
def folder(make_store):
    return make_store("folder")


@pytest.fixture
def s3(make_store):
    return make_store("s3")
