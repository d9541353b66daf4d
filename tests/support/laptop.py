"""A user's computer beside the stand-in for RunPod, with the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.numpy

from lorapod.client import Client
from tests.support import eventually
from tests.support.cloud import IMAGE, KEY
from tests.support.media import photos
from tests.support.quick import held_at, quick_trainer
from tests.support.s3 import SECRET
from tests.support.weights import model_folder

LORAPOD = str(Path(sys.executable).with_name("lorapod"))
WHERE = {"endpoint": {"endpoint": "abc123"}, "pod": {"pod": "H100"}, "local": {}}


def steps_in(path):
    """Of a LoRA that the quick trainer has made."""
    return int(safetensors.numpy.load_file(path)["x.lora_B.weight"][0])


class Laptop:
    """Its jobs are named "n" and have 6 steps, on the quick trainer unless a test changes the image."""

    def __init__(self, folder, cloud, store, monkeypatch):
        self.folder, self.cloud, self.store, self._monkeypatch = folder, cloud, store, monkeypatch
        folder.mkdir()
        monkeypatch.chdir(folder)
        own = {
            "HOME": str(folder),
            "LORAPOD_WORKSPACE": str(folder / "workspace"),
            "LORAPOD_HOME": str(folder / "state"),
        }
        usual = {"LORAPOD_POLL_SECONDS": "0.2", "LORAPOD_IMAGE": IMAGE, "LORAPOD_STORE": store.url}
        self._quick = quick_trainer(cloud.folder) | {
            "LORAPOD_PARAM_MODEL_PATH": str(model_folder(cloud.folder / "model", "flux_dev")),
        }
        for name, value in (cloud.env | own | usual).items():
            monkeypatch.setenv(name, value)
        cloud.image_env = self._quick | {"LORAPOD_UPLOAD_SECONDS": "0", "FOREIGN_FOLDER": str(folder)}
        cloud.image_env["LORAPOD_ALLOWED_ROOTS"] = str(cloud.folder / "model")
        self.endpoint = cloud.add_endpoint("abc123", env=store.env)
        params = {"name": "n", "dataset_path": str(photos(folder / "photos")), "resolution": 64, "steps": 6}
        self._params = params | {"save_every": 2, "sample_prompts": ["a cat"], "config": {"device": "cpu"}}

    def request(self, runpod=None, **params):
        return {"model": "flux_dev", "params": self._params | params} | ({"runpod": runpod} if runpod else {})

    def train_here(self):
        for name, value in self._quick.items():
            self._monkeypatch.setenv(name, value)

    def does(self, code):
        """Before each step, on machines that start from now on."""
        self._quick["EACH_STEP"] = self.cloud.image_env["EACH_STEP"] = code

    def hold_at(self, step):
        self.does(held_at(step, self.cloud.folder / "go"))

    def let_go(self):
        (self.cloud.folder / "go").touch()

    def wait_for_checkpoint(self, step):
        eventually(lambda: step in self.store.checkpoints())
        eventually(lambda: any((each.get("save") or {}).get("step") == step for each in self.attempts()))

    def attempts(self):
        keys = [key for key in self.store.versions() if key.startswith("resume/attempt-")]
        return [json.loads(self.store.read(key)) for key in keys]

    def submit(self, where, runpod=None, **params):
        if where == "local":
            self.train_here()
        client = Client()
        return client.submit(client.prepare(self.request(runpod, **params), **WHERE[where]))

    def train_command(self, where, runpod=None, **params):
        if where == "local":
            self.train_here()
        (self.folder / "request.json").write_text(json.dumps(self.request(runpod, **params)))
        return ["train", "request.json", *(word for key, value in WHERE[where].items() for word in (f"--{key}", value))]

    def start(self, *words):
        """Its output goes to out.txt and err.txt."""
        with (self.folder / "out.txt").open("w") as out, (self.folder / "err.txt").open("w") as err:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return subprocess.Popen([LORAPOD, *words], process_group=0, env=dict(os.environ), **pipes)

    def said(self):
        return (self.folder / "err.txt").read_text() + (self.folder / "out.txt").read_text()

    def run(self, *words, typed="", code=0):
        done = subprocess.run([LORAPOD, *words], input=typed, capture_output=True, text=True, timeout=600)
        said = done.stderr + done.stdout
        assert done.returncode == code, said
        assert not any(text in said for text in ("Traceback", KEY, SECRET, "\x1b")), said
        return done

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)
