"""Measure how time and memory grow with a video's length: `python -m benchmarks.long_video`.

Each stage runs in a fresh process, and its time is CPU time without the imports.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.intake import peak_mebibytes
from lorapod.client.upload.archive import pack_dataset
from lorapod.config.request import Params
from lorapod.data.items import dump_items, load_items
from lorapod.data.views import View
from lorapod.models import MODELS
from tests.support.footage import shot, write_video
from tests.support.intake import prepared

TARGET = 13  # times the time and the memory for ten times the video, where quadratic would be 100
_FPS = 24
_SIZE = (160, 96)
_SCENE_SECONDS = 10
_STAGES = ("scan", "pack", "read")


def write_film(path: Path, minutes: int) -> None:
    scenes = range(minutes * 60 // _SCENE_SECONDS)
    frames = (frame for n in scenes for frame in shot(n, _SCENE_SECONDS * _FPS, first=7 * n, size=_SIZE))
    write_video(path, frames, fps=_FPS, preset="veryfast", g=2 * _FPS)


def run_stage(stage: str) -> dict[str, float]:
    """Run one stage on the dataset in the working folder. `read` needs the list of items that `scan` leaves."""
    start = time.process_time()
    facts: dict[str, float] = {}
    if stage == "read":  # as the trainer does, and in the worst order
        for item in reversed(load_items(Path("items.json").read_bytes())):
            View(path=item.path, size=_SIZE, frames=item.frames).read()
    else:
        job = prepared(MODELS["wan21_1b"], Params(dataset_path="data", num_frames=33))
        Path("items.json").write_bytes(dump_items(job.datasets[0].items))
        facts["clips"] = len(job.datasets[0].items)
        if stage == "pack":
            start = time.process_time()
            facts["upload MB"] = pack_dataset(job, job.datasets[0], Path("packed"))["folder_path"].stat().st_size / 1e6
    return {"seconds": time.process_time() - start, "MiB": peak_mebibytes()} | facts


def measure(minutes: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        film = Path(folder, "data/film.mp4")
        write_film(film, minutes)
        print(f"{minutes} min, {film.stat().st_size / 1e6:.1f} MB")
        results = {}
        for stage in _STAGES:
            command = [sys.executable, "-m", "benchmarks.long_video", "--stage", stage, folder]
            results[stage] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            print(f"  {stage}:", ", ".join(f"{value:.4g} {name}" for name, value in results[stage].items()))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)  # makes this one of the fresh processes
    args = parser.parse_args()
    if args.stage:
        stage, folder = args.stage
        with contextlib.chdir(folder):
            print(json.dumps(run_stage(stage)))
        return 0
    short, long = measure(1), measure(10)
    growth = max(long[stage][name] / short[stage][name] for stage in _STAGES for name in ("seconds", "MiB"))
    print(f"The most growth is {growth:.1f} times. The target is {TARGET}.")
    return int(growth > TARGET)


if __name__ == "__main__":
    sys.exit(main())
