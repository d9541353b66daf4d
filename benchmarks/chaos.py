"""Kills real workers at seeded random moments, on stores that keep failing: `python -m benchmarks.chaos`.

Each kill is followed by a new worker with an empty disk, which gets the same job id, as on RunPod. The seed
decides the jobs, the kinds of moment and the delays; what a worker is doing by then depends on the machine.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from PIL import Image

from lorapod.formats.checkpoint import read_checkpoint
from tests.support.proxy import DROP, DROP_REPLY
from tests.support.runpod_queue import RunPodQueue
from tests.support.stores import KINDS, empty_store

MODELS = {"flux_dev": "adamw", "wan22_14b": "prodigy", "qwen_image": "adamw8bit"}
MOMENTS = ("starting", "training", "saving", "uploading", "finishing")
FAULTS = ((429, {"Retry-After": "1"}), 500, 502, 503, DROP, DROP_REPLY)
FAULT_RATE = 0.05
FULL_DISK = "full disk"
_PRIVATE_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
_LONGEST_ATTEMPT_SECONDS = 600


@dataclass
class Outcome:
    events: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)
    loras: dict[str, bytes] = field(default_factory=dict)

    @property
    def kills(self) -> int:
        return sum(count for event, count in self.events.items() if event.startswith("kills"))


def request_for(key: str, model: Path, photos: Path, steps: int) -> dict[str, Any]:
    train = {"dtype": "fp32", "optimizer": MODELS[key], "lr_scheduler": "cosine", "ema_config": {"use_ema": True}}
    config = {"train": train, "network": {"dropout": 0.1}, "save": {"dtype": "fp32"}, "sample": {"sample_steps": 2}}
    params = {"name": "n", "model_path": str(model), "dataset_path": str(photos), "resolution": 64, "lora_rank": 64}
    every = {"steps": steps, "save_every": max(2, steps // 16), "sample_every": steps // 3}
    return {"model": key, "params": params | every | {"config": config}}


def run_job(request: dict[str, Any], store: Any, plan: list[str], seed: int, folder: Path, rate: float) -> Outcome:
    """One attempt for each entry of `plan`, and then as many as the job needs to finish."""
    outcome, dice = Outcome(), random.Random(seed)
    request = request | {"params": request["params"] | {"store": store.url}}

    def fault(seen: Any) -> Any:
        if network.random() >= rate:
            return None
        chosen = network.choice(FAULTS)
        outcome.events["dropped connections" if isinstance(chosen, str) else "429 and 5xx replies"] += 1
        return chosen

    if store.proxy:
        network, store.proxy.fault = random.Random(seed + 1), fault
    with _reading(store, outcome, folder):
        for number, moment in enumerate([*plan, *[""] * 3]):
            stored, log = max(store.checkpoints(), default=0), folder / f"{number}.log"
            reply = _attempt(request, store, moment, dice, folder / f"disk{number}", log, outcome)
            if (start := re.search(r"Resuming from step (\d+)|Training .* parameters", log.read_text())) and (
                int(start[1] or 0) < stored
            ):
                outcome.problems.append(f"{log}: it started before the stored step {stored}")
            if reply and "error" not in reply:
                outcome.loras = {lora["file"]: store.read(lora["file"]) for lora in reply["output"]["loras"]}
                return outcome
            if reply and moment == FULL_DISK:
                outcome.events[f"full disks, answered as {reply['output']['code']}"] += 1
            elif reply:
                outcome.problems.append(f"{log}: {reply['error']}")
    outcome.problems.append(f"{folder}: the job never finished")
    return outcome


def _attempt(
    request: dict[str, Any], store: Any, moment: str, dice: random.Random, disk: Path, log: Path, outcome: Outcome
) -> dict[str, Any] | None:
    """What the worker posted, or None if it was killed first."""
    disk.mkdir(parents=True)
    own = {"LORAPOD_WORKSPACE": str(disk), "HOME": str(disk), "LORAPOD_UPLOAD_SECONDS": "0", "OMP_NUM_THREADS": "1"}
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | store.env | own
    wrapper = _small_disk(disk, dice.randrange(2**18, 2**23)) if moment == FULL_DISK else []
    with RunPodQueue() as queue, queue.worker(log, env, wrapper) as worker:
        queue.submit("the-job", request)
        has_come, give_up = _trigger(moment, dice, queue, store, disk), time.monotonic() + _LONGEST_ATTEMPT_SECONDS
        while not (replies := [body for body in queue.posted("the-job") if "status" not in body]):
            if has_come():
                outcome.events[f"kills while {moment}"] += 1
                break
            if worker.poll() is not None or time.monotonic() > give_up:
                outcome.problems.append(f"{log}: the worker died or hung")
                break
            time.sleep(0.002 if moment in ("saving", "uploading", "finishing") else 0.02)
    shutil.rmtree(disk, ignore_errors=True)
    return replies[0] if replies else None


def _trigger(moment: str, dice: random.Random, queue: Any, store: Any, disk: Path) -> Callable[[], bool]:
    """A random delay after the first sign of that moment."""
    output, requests_before = disk / "output" / "n", len(store.proxy.seen) if store.proxy else 0
    left_over = set() if store.proxy else set(store.folder.glob("n/**/.*.partial"))

    def is_uploading() -> bool:
        if store.proxy:
            return any(seen.method == "PUT" and seen.size > 10**5 for seen in store.proxy.seen[requests_before:])
        return (output / ".sending").exists() and bool(set(store.folder.glob("n/resume/.*.partial")) - left_over)

    signs: dict[str, tuple[Callable[[], object], float]] = {
        "starting": (lambda: queue.progress("the-job"), 5),
        "training": (lambda: (output / "config.yaml").exists(), 2),
        "saving": (
            lambda: next(output.glob("resume/.*.partial"), None) if (output / "config.yaml").exists() else None,
            0.005,
        ),
        "uploading": (is_uploading, 0.02),
        "finishing": (lambda: _is_final(output), 0.3),
    }
    sign, longest = signs.get(moment, (lambda: None, 0))
    delay, due = dice.uniform(0, longest), None

    def has_come() -> bool:
        nonlocal due
        with contextlib.suppress(FileNotFoundError):  # a folder went while it was read
            due = due or (time.monotonic() + delay if sign() else None)
        return due is not None and time.monotonic() >= due

    return has_come


def _is_final(output: Path) -> bool:
    return (output / "n.safetensors").exists() or (output / "n_high_noise.safetensors").exists()


def _small_disk(disk: Path, size: int) -> list[str]:
    """A file system of that size, or where none may be mounted, a limit on the size of each file."""
    mount = [*_PRIVATE_DISK, f'mount -t tmpfs -o size={size} disk "$0" && exec "$@"', str(disk)]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*mount, "true"], check=True, capture_output=True)
        return mount
    return ["sh", "-c", f'ulimit -f {size // 4096} && exec "$@"', "sh"]


@contextlib.contextmanager
def _reading(store: Any, outcome: Outcome, folder: Path) -> Iterator[None]:
    """Opens every version of every file that shows in the store."""

    def read() -> None:
        known: dict[str, object] = {}
        for is_last in itertools.chain(iter(done.is_set, True), [True]):
            for key, version in store.versions().items():
                if known.get(key) != version and (data := store.read(key)) is not None:
                    known[key] = version
                    outcome.events["files read from the stores"] += 1
                    if not is_whole(key, data, folder):
                        outcome.problems.append(f"{folder}: {key} was torn")
            done.wait(0 if is_last else 0.1 if store.proxy else 0.01)

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            yield
        finally:
            done.set()
        reader.result()


def is_whole(key: str, data: bytes, folder: Path) -> bool:
    try:
        if key.endswith(".checkpoint"):
            (folder / "read.checkpoint").write_bytes(data)
            return read_checkpoint(folder / "read.checkpoint") is not None
        if key.endswith(".safetensors"):
            return bool(safetensors.deserialize(data))
        if key.endswith(".json"):
            return "format" in json.loads(data)
        if key.startswith("samples/"):
            return bool(Image.open(io.BytesIO(data)).tobytes())
    except (ValueError, OSError, safetensors.SafetensorError):
        return False
    return data.endswith(b"\n")


def unbroken_run(request: dict[str, Any], folder: Path) -> dict[str, bytes]:
    folder.mkdir()
    with empty_store("folder", folder / "store") as store:
        outcome = run_job(request, store, [], 0, folder, 0)
    assert outcome.loras and not outcome.problems, outcome.problems
    return outcome.loras


def main() -> int:
    from tests.support.media import photos
    from tests.support.s3 import S3Server
    from tests.support.tiny import build_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--lanes", type=int, default=2, help="jobs at a time")
    args = parser.parse_args()
    root, total, numbers = Path(tempfile.mkdtemp(prefix="chaos-")), Outcome(), itertools.count()
    data = photos(root / "photos", 5)
    requests = {key: request_for(key, build_model(key, root / key), data, args.steps) for key in MODELS}
    pairs = list(itertools.product(MODELS, KINDS))

    def lane(_: int) -> None:
        while total.kills < args.kills:
            dice = random.Random(f"{args.seed} {(number := next(numbers))}")
            (key, kind), folder = pairs[number % len(pairs)], root / f"job{number}"
            plan = [*dice.choices(MOMENTS[:-1], k=6), "finishing"]
            plan.insert(dice.randrange(len(plan) - 1), FULL_DISK)
            folder.mkdir()
            with empty_store(kind, folder / "store", s3) as store:
                outcome = run_job(requests[key], store, plan, dice.randrange(2**32), folder, FAULT_RATE)
            if outcome.loras != expected[key]:
                outcome.problems.append(f"{folder}: the LoRA differs from the unbroken run's")
            print(f"Job {number}, {key} on {kind}: {outcome.kills} kills, {len(outcome.problems)} problems", flush=True)
            total.events += outcome.events + collections.Counter(["jobs"])
            total.problems += outcome.problems

    with S3Server() as s3, ThreadPoolExecutor(args.lanes) as pool:
        runs = pool.map(lambda key: unbroken_run(requests[key], root / f"unbroken-{key}"), MODELS)
        expected = dict(zip(MODELS, runs, strict=True))
        list(pool.map(lane, range(args.lanes)))
    print(f"S3 was {s3.name}. {total.kills} kills, {len(total.problems)} problems")
    print(*(f"{count:6} {event}" for event, count in sorted(total.events.items())), *total.problems, sep="\n")
    if not total.problems:
        shutil.rmtree(root)
    return int(bool(total.problems))


if __name__ == "__main__":
    sys.exit(main())
