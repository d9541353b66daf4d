"""A user's computer for end-to-end tests, with the real command line and the stand-in for RunPod."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.numpy

from lorapod.client import Client
from tests.support import eventually
from tests.support.cloud import IMAGE, KEY
from tests.support.cloud.machines import kill_all_with
from tests.support.media import photos
from tests.support.quick import held_at, quick_trainer
from tests.support.s3 import SECRET
from tests.support.weights import model_folder

LORAPOD = str(Path(sys.executable).with_name("lorapod"))
WHERE = {"endpoint": {"endpoint": "abc123"}, "pod": {"pod": "H100"}, "local": {}}


def steps_in(path):
    """Return the number of steps that the quick trainer has written into a LoRA."""
    return int(safetensors.numpy.load_file(path)["x.lora_B.weight"][0])


def train_command(request, where):
    """Write the request to a file, and return the command that trains it."""
    Path("request.json").write_text(json.dumps(request))
    command = ["train", "request.json"]
    for flag, value in WHERE[where].items():
        command += [f"--{flag}", value]
    return command


def _check_output(output, exit_code, expected_code):
    assert exit_code == expected_code, output
    assert not any(text in output for text in ("Traceback", KEY, SECRET, "\x1b")), output


class Laptop:
    """A user's computer. Its jobs are named "n", have 6 steps, and run the quick trainer unless a test changes that."""

    def __init__(self, folder, cloud, store, monkeypatch):
        self.folder = folder
        self.cloud = cloud
        self.store = store
        self._monkeypatch = monkeypatch
        folder.mkdir()
        monkeypatch.chdir(folder)
        laptop_env = {
            "HOME": str(folder),
            "USERPROFILE": str(folder),
            "LORAPOD_WORKSPACE": str(folder / "workspace"),
            "LORAPOD_HOME": str(folder / "state"),
            "LORAPOD_POLL_SECONDS": "0.2",
            "LORAPOD_IMAGE": IMAGE,
            "LORAPOD_STORE": store.url,
        }
        self._trainer_env = quick_trainer(cloud.folder, forked=sys.platform == "linux") | {
            "LORAPOD_PARAM_MODEL_PATH": str(model_folder(cloud.folder / "model", "flux_dev")),
        }
        for name, value in (cloud.env | laptop_env).items():
            monkeypatch.setenv(name, value)
        cloud.image_env = self._trainer_env | {"LORAPOD_UPLOAD_SECONDS": "0", "FOREIGN_FOLDER": str(folder)}
        cloud.image_env["LORAPOD_ALLOWED_ROOTS"] = str(cloud.folder / "model")
        self.endpoint = cloud.add_endpoint("abc123", env=store.env)
        params = {"name": "n", "dataset_path": str(photos(folder / "photos")), "resolution": 64, "steps": 6}
        self._params = params | {"save_every": 2, "sample_prompts": ["a cat"], "config": {"device": "cpu"}}
        self._params["sample_every"] = 500

    def request(self, runpod=None, **params):
        request = {"model": "flux_dev", "params": self._params | params}
        if runpod:
            request["runpod"] = runpod
        return request

    def train_here(self):
        for name, value in self._trainer_env.items():
            self._monkeypatch.setenv(name, value)

    def does(self, code):
        """Make the quick trainer run the code before each step, on machines that start from now on."""
        self._trainer_env["EACH_STEP"] = code
        self.cloud.image_env["EACH_STEP"] = code

    def hold_at(self, step):
        """Make the quick trainer wait at a step until `let_go` is called or it is told to stop."""
        self.does(held_at(step, self.cloud.folder / "go"))

    def let_go(self):
        (self.cloud.folder / "go").touch()

    def wait_for_checkpoint(self, step):
        eventually(lambda: step in self.store.checkpoints())
        eventually(lambda: any((attempt.get("save") or {}).get("step") == step for attempt in self.attempts()))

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
        return train_command(self.request(runpod, **params), where)

    def switch_off(self):
        """Kill the processes that the client has left running on this computer, such as a pod's guard."""
        kill_all_with("LORAPOD_HOME", str(self.folder / "state"))

    def start(self, *words):
        """Start the command line in the background. Its output goes to out.txt and err.txt."""
        with (self.folder / "out.txt").open("w") as out, (self.folder / "err.txt").open("w") as err:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return subprocess.Popen([LORAPOD, *words], process_group=0, env=dict(os.environ), **pipes)

    def said(self):
        """Return the output so far of the command that `start` started."""
        return (self.folder / "err.txt").read_text() + (self.folder / "out.txt").read_text()

    def run(self, *words, typed="", code=0):
        """Run the command line. Check its exit code, and that it shows no traceback, key or escape code."""
        done = subprocess.run([LORAPOD, *words], input=typed, capture_output=True, text=True, timeout=600)
        _check_output(done.stderr + done.stdout, done.returncode, code)
        return done

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)
