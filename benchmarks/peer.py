"""Whole jobs on the CPU, beside an installed ostris/ai-toolkit: `python -m benchmarks.peer --peer DIR`.

Three things train one small FLUX on the same photos: that checkout on its own FLUX example, our trainer on the
very same file, and our worker on its preset, first cold and then warm. The example keeps all but its paths and
sizes; it is not quantised, and nobody draws previews. Every run starts with no cache of latents or text.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil
import yaml

from benchmarks.small_flux import write_small_flux

_ROOT = Path(__file__).parent.parent
_EXAMPLE = "config/examples/train_lora_flux_24gb.yaml"
_WARM_UP = 2  # steps
_WORKER = """
import asyncio, json, sys, rp_handler
from lorapod.worker.startup import prepare
prepare(rp_handler.worker.warm_up)
for line in sys.stdin:
    result = asyncio.run(rp_handler.handler(json.loads(line)))
    print("finished", result.get("finished") or result, flush=True)
"""
# Our run, what is compared with the checkout's, and the target.
COMPARISONS = {
    "Seconds a step, our preset": ("warm", "step", 0.75),
    "Seconds a step, the same file": ("same", "step", 0.85),
    "Peak MiB, the same file": ("same", "mebibytes", 1.0),
    "Seconds to the first update, the same file": ("same", "start", 0.5),
    "Seconds to the first update, a cold worker": ("cold", "start", 0.5),
    "Seconds to the first update, a warm worker": ("warm", "start", 0.15),
}


@dataclass(frozen=True)
class Run:
    start: float
    step: float
    mebibytes: float


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self._folder, self._args, self._numbers = folder, args, itertools.count()
        write_small_flux(folder, args.layers, args.heads)
        self._stamps, self._log = folder / "stamps", folder / "log"
        self._env = os.environ | {
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(_ROOT / "benchmarks" / "stamping"), os.environ.get("PYTHONPATH")])
            ),
            "STAMPS": str(self._stamps),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "NO_ALBUMENTATIONS_UPDATE": "1",
            "LORAPOD_STANDBY": "1",
        }

    def peer(self) -> dict[str, Run]:
        checkout = self._args.peer
        pythons = (checkout / name / "bin" / "python" for name in ("venv", ".venv"))
        return {"peer": self._on_example(next(filter(Path.exists, pythons), Path(sys.executable)), checkout)}

    def same(self) -> dict[str, Run]:
        return {"same": self._on_example(Path(sys.executable), _ROOT / "ai-toolkit")}

    def worker(self) -> dict[str, Run]:
        runs, home, started = {}, self._fresh(), time.time()
        with self._log.open("w") as log:
            options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            with subprocess.Popen([sys.executable, "-c", _WORKER], env=self._env_in(home), **options) as worker:
                for name, steps in (("cold", 1), ("warm", self._args.steps)):
                    assert worker.stdin and worker.stdout
                    if name == "warm":
                        await_idle(psutil.Process(worker.pid))
                        shutil.rmtree(home / ".lorapod" / "scratch" / "encoded")
                        started = time.time()
                    print(json.dumps(self._request(name, home, steps)), file=worker.stdin, flush=True)
                    self._await_result(worker.stdout)
                    runs[name] = self._run(started, steps, 0)
        return runs

    def _on_example(self, python: Path, checkout: Path) -> Run:
        args, home = self._args, self._fresh()
        job = yaml.safe_load((args.peer / _EXAMPLE).read_text())
        (process,) = job["config"]["process"]
        process |= {"training_folder": str(home / "output"), "device": "cpu"}
        process["model"] |= {"name_or_path": str(self._folder / "model"), "quantize": False}
        process["datasets"][0] |= {"folder_path": str(home / "photos"), "resolution": [args.resolution]}
        process["train"] |= {"steps": args.steps, "dtype": args.dtype, "disable_sampling": True}
        process["train"]["lr"] = float(process["train"]["lr"])
        (home / "job.yaml").write_text(yaml.safe_dump(job))
        started, command = time.time(), [str(python), "run.py", str(home / "job.yaml")]
        with (
            self._log.open("w") as log,
            subprocess.Popen(command, cwd=checkout, env=self._env_in(home), stdout=log, stderr=log) as trainer,
        ):
            usage = os.wait4(trainer.pid, 0)[2]
        return self._run(started, args.steps, usage.ru_maxrss / 1024)

    def _request(self, name: str, home: Path, steps: int) -> dict[str, Any]:
        params = {
            "name": name,
            "model_path": str(self._folder / "model"),
            "dataset_path": str(home / "photos"),
            "resolution": self._args.resolution,
            "steps": steps,
            "sample_prompts": [],
            "config": {"train": {"dtype": self._args.dtype}},
        }
        return {"id": name, "input": {"model": "flux_dev", "params": params}}

    def _fresh(self) -> Path:
        home = self._folder / f"run-{next(self._numbers)}"
        shutil.copytree(self._folder / "photos", home / "photos")
        return home

    def _env_in(self, home: Path) -> dict[str, str]:
        return self._env | {"LORAPOD_WORKSPACE": str(home)}

    def _await_result(self, lines: IO[str]) -> None:
        if (line := next((line for line in lines if line.startswith("finished")), "")) != "finished True\n":
            sys.exit(f"The worker failed: {line}{self._log.read_text()[-3000:]}")

    def _run(self, started: float, steps: int, mebibytes: float) -> Run:
        stamps = [*map(float, self._stamps.read_text().split())] if self._stamps.exists() else []
        if len(stamps) != steps:
            sys.exit(f"A trainer made {len(stamps)} of {steps} updates:\n{self._log.read_text()[-3000:]}")
        self._stamps.unlink()
        gaps = [later - earlier for earlier, later in itertools.pairwise(stamps[_WARM_UP - 1 :])]
        return Run(stamps[0] - started, statistics.median(gaps or [0]), mebibytes)


def await_idle(worker: psutil.Process) -> None:
    """Until its next trainer has finished importing."""
    before, used = -1.0, 0.0
    while used != before:
        time.sleep(1)
        before, used = used, sum(sum(child.cpu_times()[:2]) for child in worker.children(recursive=True))


def measure(args: argparse.Namespace) -> list[dict[str, Run]]:
    """The order is reversed in every other round."""
    with tempfile.TemporaryDirectory() as folder:
        bench, rounds = Bench(Path(folder), args), []
        for number in range(args.pairs):
            sides = (bench.same, bench.peer, bench.worker)[:: (-1) ** number]
            rounds.append({name: run for side in sides for name, run in side().items()})
            print(rounds[-1], flush=True)
    return rounds


def compare(rounds: list[dict[str, Run]]) -> bool:
    """True if every target is met."""
    met = True
    for title, (name, figure, target) in COMPARISONS.items():
        pairs = [(getattr(each[name], figure), getattr(each["peer"], figure)) for each in rounds]
        ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        ratio = statistics.median(ratios)
        print(
            f"{title}: {ours:.2f} against {theirs:.2f}, ratio {ratio:.3f} ({min(ratios):.2f} to {max(ratios):.2f}); "
            f"target {target}"
        )
        met = met and ratio <= target
    return met


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=lambda text: Path(text).absolute(), required=True, metavar="DIR")
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--layers", type=int, default=4, help="double blocks; there are twice as many single ones")
    parser.add_argument("--heads", type=int, default=12, help="of 32 features each")
    parser.add_argument("--resolution", type=int, default=256, help="at most 512")
    parser.add_argument("--steps", type=int, default=7, help=f"in each run; the first {_WARM_UP} are not timed")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args(argv)
    if not (args.peer / _EXAMPLE).is_file():
        parser.error(f"{args.peer} has no {_EXAMPLE}: name a checkout of ostris/ai-toolkit.")
    if args.steps <= _WARM_UP:
        parser.error(f"--steps must be more than {_WARM_UP}.")
    return args


if __name__ == "__main__":
    sys.exit(not compare(measure(parse(sys.argv[1:]))))
