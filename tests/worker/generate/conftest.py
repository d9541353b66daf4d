import asyncio
import json
import shutil

import pytest

import rp_handler
from lorapod.demo import MODEL as TOY
from lorapod.worker.dispatch import Worker
from tests.support import FORMAT_1
from tests.support.contract import conforming

# A generating process without torch. It runs each picture's negative prompt as code, and then writes a grey picture.
STAND_IN = """
import json, os, sys, time
from pathlib import Path
from PIL import Image
from lorapod.formats import events
from lorapod.formats.generation_events import Generated

def fail(code, reason=None):
    emit(events.Failed(code=code, message="It broke.", reason=reason))
    sys.exit(1)

emit = events.open_emitter()
if not sys.stdin.readline():
    sys.exit()
for line in sys.stdin:
    task = json.loads(line)
    with open("tasks.jsonl", "a") as tasks:
        print(json.dumps(task | {"pid": os.getpid()}), file=tasks)
    emit(events.Phase(name="generating"))
    for index, picture in enumerate(task["pictures"]):
        request = picture["request"]
        exec(request["negative"])
        Image.new("RGB", (request["width"], request["height"]), "grey").save(picture["path"])
        emit(Generated(index=index, seconds=0.1))
    emit(events.TaskDone(result="null"))
"""


class LivingWorker:
    """One worker on one event loop, as RunPod's SDK runs it."""

    def __init__(self, runner):
        self.runner = runner
        self.worker = Worker(rp_handler.ACTIONS)
        self.updates = []
        self.on_progress = self.updates.append

    def handle(self, request, job_id="job-1", **extra):
        return self.worker.handle({"id": job_id, "input": request, **extra}, lambda update: self.on_progress(update))

    def send(self, request, job_id="job-1", **extra):
        earlier = len(self.updates)
        result = self.runner.run(self.handle(request, job_id, **extra))
        return conforming(request, result, self.updates[earlier:])

    @staticmethod
    def request(model="flux_dev", action="generate", **params):
        """Return a request for the toy. One that names a job leaves the weights and the size to it."""
        toy = {"model_path": str(TOY), "width": 64, "height": 64, "config": {"train": {"dtype": "fp32"}}}
        params = {"prompts": ["a cat"]} | ({} if "name" in params else toy) | params
        return {"action": action, "model": model, "params": params}

    def generate(self, job_id="job-1", **params):
        return self.send(self.request(**params), job_id)

    @property
    def loaded(self):
        return self.send({"action": "status"})["loaded"]


@pytest.fixture
def worker():
    with asyncio.Runner() as runner:
        living = LivingWorker(runner)
        yield living
        living.worker.close()


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """Use the stand-in, and return a function that lists the tasks that it has got."""
    (tmp_path / "trainer" / "lorapod_trainer").mkdir(parents=True)
    (tmp_path / "trainer" / "run.py").write_text(STAND_IN)
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(tmp_path / "trainer"))
    record = tmp_path / "tasks.jsonl"
    record.touch()
    return lambda: [json.loads(line) for line in record.read_text().splitlines()]


@pytest.fixture
def stored_jobs(make_store, tmp_path):
    """Return a function that makes a store with the first release's jobs "finished" and "half"."""
    shutil.copytree(TOY, tmp_path / "model")

    def make(kind):
        store = make_store(kind)
        for job in (FORMAT_1 / "worker" / "store").iterdir():
            for path in filter(lambda path: path.is_file(), job.rglob("*")):
                store.write(path.relative_to(job).as_posix(), path.read_bytes(), job.name)
        if kind == "hf":
            store.hub.private.add("me/loras")
        return store

    return make
