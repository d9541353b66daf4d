"""One worker process on the real SDK takes 200 mixed jobs. It stays the same size, and keeps the jobs apart.

Each job's name, trigger word, captions, prompts and sources carry a mark of its own, such as `mark017`.
`pytest -m long -s tests/stress/test_soak.py` prints the figures.
"""

import base64
import collections
import contextlib
import functools
import io
import itertools
import json
import os
import random
import re
import shutil
import statistics
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest
from PIL import Image

from lorapod.config.presets import preset_defaults
from lorapod.models import MODELS
from lorapod.run_state import scratch
from tests.support import ROOT, eventually
from tests.support.intake import tarred, write_file, write_folder, zipped
from tests.support.quick import quick_trainer
from tests.support.runpod_queue import RunPodQueue
from tests.support.s3 import KEY_ID, SECRET
from tests.support.server import Server
from tests.support.stores import KINDS
from tests.support.weights import model_folder

# Four rounds of these, each in another order, and with one job for the real trainer.
ROUND = {"good": 14, "again": 2, "conflict": 1, "cancelled": 3, "crashed": 2, "bad": 16, "question": 10}
REAL = ("flux_dev", "wan22_14b", "qwen_image_edit", "qwen_image")
QUICK = [key for key, model in MODELS.items() if len(model.experts) == 1]
MARK = re.compile(rb"mark\d{3}")
AT_START = """
items = Path(process.datasets[0].manifest).read_text()
saw = {"process": process.model_dump(mode="json"), "items": items, "environment": dict(os.environ)}
Path(os.environ["LAUNCHES"]).with_name(f"saw-{job.name}").write_text(json.dumps(saw))
"""
EACH_STEP = """
while step == 3 and "cancelled" in job.name and not stops: time.sleep(0.02)
if step == 3 and "crashed" in job.name: os.kill(os.getpid(), signal.SIGKILL)
"""
Size = collections.namedtuple("Size", "megabytes descriptors threads processes files kilobytes")


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


class Soak:
    """Each kind of job is a method, which sends one and checks how it ended."""

    def __init__(self, queue, worker, stores, web, tiny):
        self.queue, self.worker, self.stores, self.web, self.tiny = queue, psutil.Process(worker.pid), stores, web, tiny
        self.random, self.sent, self.finished, self.sizes = random.Random(0), 0, [], []

    def good(self):
        job, store = self._job("good")
        output = self._answer(job)["output"]
        assert (output["status"], output.get("steps_done")) == ("success", job["input"]["params"]["steps"]), output
        self._check_trainer(job)
        self._check_store(job, store)
        self.finished.append((job, output))

    def again(self):
        job, first = self.random.choice(self.finished)
        output = self._answer(job)["output"]
        assert (output["replayed"], output["loras"][0]["sha256"]) == (True, first["loras"][0]["sha256"])

    def conflict(self):
        job, _ = self.random.choice(self.finished)
        request = job["input"] | {"params": job["input"]["params"] | {"learning_rate": 0.5}}
        assert self._answer(job | {"input": request})["output"]["code"] == "conflict"

    def cancelled(self):
        """Before its trainer starts, or in mid-run."""
        job, store = self._job("cancelled")
        early, job_id = self.random.random() < 0.3, self._submit(job)
        posts = functools.partial(self.queue.posted, job_id)
        eventually(lambda: any(early or post["output"].get("step", 3) == 3 for post in posts()), 300)
        assert all("status" in post for post in posts()), posts()[-1]
        self.queue.stops.put(job_id)
        eventually(lambda: f"{job_id} | Job stopped." in Path("log").read_text(), 300)
        self._measure(job, job_id)
        if not early:
            assert store.checkpoints(job["input"]["params"]["name"])[-1] == 4
            self._check_trainer(job)
            self._check_store(job, store)

    def crashed(self):
        job, store = self._job("crashed")
        assert self._answer(job)["output"]["code"] == "out_of_memory"
        self._check_trainer(job)
        self._check_store(job, store)

    def bad(self):
        job, _ = self._job("bad", sources=["folder"], stores=["folder"])
        mark = job["input"]["params"]["trigger_word"]
        faults = [
            *[("invalid_request", fault) for fault in ({"steps": mark}, {mark: 1}, {"store": f"ftp://{mark}"})] * 3,
            *[("invalid_request", {"config": {"train": {"optimizer": mark}}})] * 3,
            ("dataset", {"dataset_path": f"{mark}-missing"}),
            ("dataset", {"dataset_path": f"{self.web.url}/{mark}-missing.zip"}),
            ("dataset", {"dataset_path": write_file(zipped(self._files(mark))[:-30], f"{mark}-cut.zip")}),
            ("dataset", {"dataset_path": write_folder(f"{mark}-junk", {"a.png": mark.encode()})}),
            ("weights", {"model_path": f"./{mark}-missing"}),
            ("store", {"store": f"s3://{mark}-missing"}),
        ]
        code, fault = self.random.choice(faults)
        job["input"]["params"] |= fault
        answer = self._answer(job)
        assert answer["output"]["code"] == code, answer
        assert "Unexpected" not in answer["error"]

    def question(self):
        """Never `cleanup`, which would hide a disk that fills."""
        action = self.random.choice(["status", "list_models", "check_cache", "prefetch", "inspect", "plan"])
        job, _ = self._job(action, sources=["folder"])
        job["input"]["action"] = action
        answer = self._answer(job)
        assert answer["output"]["status"] == "success", answer

    def real(self, key):
        """Two jobs: after the first, the worker finds the real run.py and puts it on standby for the second."""
        script = Path(os.environ["AI_TOOLKIT_DIR"], "run.py")
        quick = script.read_bytes()
        job, store = self._job("real", key)
        job["input"]["params"] |= {"model_path": str(self.tiny(key)), "steps": 2}
        job["input"]["params"]["config"] |= {"train": {"dtype": "fp32"}, "sample": {"sample_steps": 1}}
        shutil.copy(ROOT / "ai-toolkit" / "run.py", script)
        self._answer(job | {"input": job["input"] | {"action": "inspect"}})
        (waiting,) = eventually(lambda: [child for child in self.worker.children() if _has_torch(child)], 300)
        job_id = self._submit(job)
        output = self.queue.result(job_id)["output"]
        script.write_bytes(quick)
        self._measure(job, job_id)
        assert (output["status"], output.get("steps_done"), waiting.is_running()) == ("success", 2, False), output
        assert (output["trainable_parameters"] > 1000, len(output["loras"])) == (True, len(MODELS[key].experts))
        self._check_store(job, store)

    def _job(self, kind, key=None, sources=("folder", "folder", "tar", "inline", "web", "s3"), stores=None):
        mark, key, pick = f"mark{self.sent:03d}", key or self.random.choice(QUICK), self.random.choice
        store_kind = pick(stores or ["folder", "folder", "folder", "s3", "s3Config", "hf"])
        store = self.stores[store_kind.removesuffix("Config")]
        params = {"name": f"{kind}-{mark}", "trigger_word": mark, "sample_prompts": [f"a {mark}"], "store": store.url}
        params |= {"model_path": f"models/{key}", "resolution": 64, "steps": pick([5, 6]), "save_every": 2}
        params |= {
            "config": {"device": "cpu", "model": {"assistant_lora_path": ""}},
            **self._dataset(mark, pick(sources)),
        }
        chosen = {"learning_rate": (self.sent + 1) * 1e-6, "lora_rank": pick([2, 4]), "seed": self.sent}
        params |= {name: value for name, value in chosen.items() if pick([True, False])}
        if MODELS[key].max_controls:
            params["control_path"] = write_folder(f"{mark}-before", self._files(mark, captions=False))
        keys = {
            "accessId": KEY_ID,
            "accessSecret": SECRET,
            "bucketName": "b",
            "endpointUrl": store.env.get("AWS_ENDPOINT_URL"),
        }
        return {"input": {"model": key, "params": params}} | (
            {"s3Config": keys} if store_kind == "s3Config" else {}
        ), store

    def _files(self, mark, captions=True):
        files = {}
        for n in range(2):
            Image.frombytes("RGB", (64, 64), self.random.randbytes(64 * 64 * 3)).save(data := io.BytesIO(), "png")
            files |= {f"{n}.png": data.getvalue()} | ({f"{n}.txt": f"photo {n}, {mark}".encode()} if captions else {})
        return files

    def _dataset(self, mark, source):
        files, bucket = self._files(mark), self.stores["s3"]
        if source == "inline":
            return {"dataset_files": {name: base64.b64encode(data).decode() for name, data in files.items()}}
        if source == "s3":
            bucket.client.put_object(Bucket=bucket.bucket, Key=f"{mark}.zip", Body=zipped(files))
            return {"dataset_path": f"s3://{bucket.bucket}/{mark}.zip"}
        if source == "web":
            return {"dataset_path": f"{self.web.url}/{write_file(zipped(files), f'{mark}.zip')}"}
        return {"dataset_path": write_file(tarred(files, "gz"), mark) if source == "tar" else write_folder(mark, files)}

    def _submit(self, job):
        self.sent += 1
        self.queue.jobs.put(job | {"id": f"job-{self.sent}"})
        return f"job-{self.sent}"

    def _answer(self, job):
        job_id = self._submit(job)
        answer = self.queue.result(job_id)
        self._measure(job, job_id)
        return answer

    def _measure(self, job, job_id):
        assert _marks(json.dumps(self.queue.posted(job_id))) <= _marks(json.dumps(job))
        paths = [path for top in ("workspace", "home", "tmp", "volume") for path in Path(top).rglob("*")]
        paths = [path for path in paths if "shard-cache" not in path.parts]  # hf_xet limits this cache by itself
        stored = 0
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                stored += path.stat().st_size if path.is_file() else 0
        worker, processes = self.worker, len(self.worker.children(recursive=True))
        memory = worker.memory_info().rss / 2**20
        self.sizes.append(Size(memory, worker.num_fds(), worker.num_threads(), processes, len(paths), stored / 1024))

    def _check_trainer(self, job):
        key, params = job["input"]["model"], job["input"]["params"]
        text = Path(f"saw-{params['name']}").read_text()
        process, wanted = json.loads(text)["process"], preset_defaults(MODELS[key]) | {"seed": None} | params
        assert _marks(text) == _marks(params["name"])
        assert (process["train"]["lr"], process["network"]["linear"], process["training_seed"]) == (
            wanted["learning_rate"],
            wanted["lora_rank"],
            wanted["seed"],
        )
        assert {Path(path).parent.name for path in process["model"]["model_paths"].values()} == {key}

    def _check_store(self, job, store):
        name = job["input"]["params"]["name"]
        files = store.files(name)
        assert "log.txt" in files
        assert set(MARK.findall(b"\n".join(files.values()))) == _marks(name)
        assert [other.kind for other in self.stores.values() if other.versions(name)] == [store.kind]


def _marks(text):
    return set(MARK.findall(text.encode()))


def _has_torch(process):
    with contextlib.suppress(psutil.Error):
        return any("libtorch" in region.path for region in process.memory_maps())
    return False


def _strays(worker):
    """Processes that the worker started, and that are no longer its descendants."""
    family, found = {worker, *worker.children(recursive=True)}, []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process not in family and process.environ().get("TMPDIR") == os.environ["TMPDIR"]:
                found.append(process.cmdline())
    return found


@pytest.mark.long
def test_a_worker_stays_flat_and_keeps_its_jobs_apart(tmp_path, monkeypatch, make_store, tiny):
    stores = {kind: make_store(kind) for kind in KINDS}
    for key in QUICK:
        config = model_folder(tmp_path / "models" / key, key) / "transformer" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | MODELS[key].stock_config))  # or it is a sibling
    (tmp_path / "tmp").mkdir()
    settings = {"AT_START": AT_START, "EACH_STEP": EACH_STEP, "TMPDIR": str(tmp_path / "tmp")}
    settings |= {"LORAPOD_ALLOW_PRIVATE_URLS": "1", "LORAPOD_USD_PER_HOUR": "1", "LORAPOD_CACHE_GB": "1e-4"}
    for name, value in (quick_trainer(tmp_path, forked=False) | settings).items():
        monkeypatch.setenv(name, value)
    with (
        Server(functools.partial(_Files, directory=tmp_path)) as web,
        RunPodQueue() as queue,
        queue.worker(tmp_path / "log") as worker,
    ):
        soak = Soak(queue, worker, stores, web, tiny)
        for key in REAL:
            first, *rest = [getattr(soak, kind) for kind, count in ROUND.items() for _ in range(count)]
            rest.append(functools.partial(soak.real, key))
            for send in [first, *soak.random.sample(rest, len(rest))]:
                send()
        assert _strays(soak.worker) == []
        assert not _has_torch(soak.worker)
        seconds = sum(soak.worker.cpu_times()[:4])

    # Medians, as a sample may catch a socket or a thread that is about to go.
    count = len(soak.sizes) // len(REAL)
    rounds = [soak.sizes[start : start + count] for start in range(0, len(soak.sizes), count)]
    rounds = [Size(*(round(statistics.median(values), 1) for values in zip(*sizes, strict=True))) for sizes in rounds]
    print(f"{soak.sent} jobs in {seconds:.0f} CPU-seconds, by round:", *rounds, sep="\n")  # noqa: T201
    warm, last = rounds[1], rounds[-1]
    assert soak.sent == 200
    # Memory settles in a few jumps of 8 MB or more, and one may come late. A leak grows with every job instead.
    jumps = [later.megabytes - earlier.megabytes for earlier, later in itertools.pairwise(soak.sizes[count:])]
    assert last.megabytes - min(max(jumps), 16) < warm.megabytes + 10
    assert last.descriptors <= warm.descriptors + 1
    assert last.threads <= warm.threads + 1
    assert last.processes == 3  # the SDK's heartbeat, and the next trainer with its guard
    assert last.files < warm.files * 1.5
    assert last.kilobytes < warm.kilobytes + 10  # less than one job's files
    on_disk = {mark for path in Path("workspace").rglob("*") for mark in _marks(str(path))}
    assert len(on_disk) <= scratch.KEPT_JOBS + 1
    assert "Traceback" not in (tmp_path / "log").read_text()
