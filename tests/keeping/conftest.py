import asyncio
import itertools
import json
import shutil
from pathlib import Path

import pytest

import rp_handler
from lorapod.worker.dispatch import Worker
from tests.support import ROOT, eventually
from tests.support.handler import send
from tests.support.media import photos
from tests.support.weights import model_folder


class Jobs:
    """Jobs named "n" on a quick stand-in for the trainer. Each goes to a new worker with an empty disk."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch, self._disks = folder, monkeypatch, itertools.count()
        (folder / "quick" / "lorapod_trainer").mkdir(parents=True)
        shutil.copy(ROOT / "tests" / "support" / "quick_run.py", folder / "quick" / "run.py")
        monkeypatch.setenv("AI_TOOLKIT_DIR", str(folder / "quick"))
        monkeypatch.setenv("LAUNCHES", str(folder / "launches"))
        (folder / "launches").touch()
        self.params = {
            "name": "n",
            "dataset_path": str(photos(folder / "data")),
            "model_path": str(model_folder(folder / "model", "flux_dev")),
            "resolution": 64,
            "steps": 6,
            "save_every": 2,
            "sample_prompts": ["a cat"],
            "config": {"device": "cpu"},
        }

    @property
    def launches(self):
        return len((self._folder / "launches").read_text())

    def request(self, store=None, does="", same_worker=False, **params):
        """`does` is Python that the trainer runs before each step."""
        self._monkeypatch.setenv("EACH_STEP", does)
        if not same_worker:
            self.disk = self._folder / f"disk{next(self._disks)}"
            self._monkeypatch.setenv("LORAPOD_WORKSPACE", str(self.disk))
        return {"model": "flux_dev", "params": self.params | {"store": getattr(store, "url", store)} | params}

    def __call__(self, store=None, job=None, **params):
        return send(self.request(store, **params), **(job or {}))

    def start(self, store=None, **params):
        job = {"id": "job", "input": self.request(store, **params)}
        return asyncio.create_task(Worker(rp_handler.ACTIONS).handle(job))

    def unfinished(self, store, at=4, **params):
        """Leaves the store as a job does whose trainer fails after step `at`."""
        result = self(store, does=f"if step == {at}: raise JobError('gpu', 'It broke.')", **params)
        assert result["code"] == "gpu", result
        return result

    @staticmethod
    def attempts(store):
        keys = [key for key in store.versions() if key.startswith("resume/attempt-")]
        return sorted((json.loads(store.read(key)) for key in keys), key=lambda attempt: attempt["updated"])

    @staticmethod
    def held_at(step, gate="go"):
        """For `does`: the trainer waits there until the file `gate` exists, or it is stopped."""
        path = Path(gate).absolute()
        return f"while step == {step} and not stops and not Path({str(path)!r}).exists(): time.sleep(0.01)"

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
