"""How fast a dataset is taken in, and how that scales: `python -m benchmarks.intake`.

Every timing is of a fresh process, and leaves out its imports.
"""

import asyncio
import importlib.resources
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from lorapod.core.threads import THREADS

SPEED_TARGET, MEMORY_TARGET = 1.2, 1.5
TIME_TARGET = 11  # for ten times the pictures: linear, with some room for noise
_PAIRS = 5


def write_photos(folder: Path, count: int, size: tuple[int, int], distinct: int) -> None:
    """Crops of a real photo with a sensor's grain, each with a caption. Past `distinct`, they are hard links."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    with importlib.resources.as_file(importlib.resources.files("skimage") / "data" / "coffee.png") as path:
        source = Image.open(path).convert("RGB")
    for n in range(count):
        (folder / f"{n}.txt").write_text(f"photo number {n}")
        if n >= distinct:
            (folder / f"{n}.jpg").hardlink_to(folder / f"{n % distinct}.jpg")
            continue
        left, top = map(int, rng.integers(0, (300, 175)))
        pixels = np.asarray(source.resize(size, box=(left, top, left + 300, top + 225)), np.int16)
        grain = rng.integers(-6, 7, (size[1], size[0], 1), np.int16)
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(folder / f"{n}.jpg", quality=90)


def bare(folder: str) -> float:
    def decode(path: Path) -> None:
        with Image.open(path) as image:
            image.draft("RGB", (64, 64))  # an eighth, the most that JPEG allows
            image.load()

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(decode, Path(folder).glob("*.jpg")))
    return time.perf_counter() - start


def job(action: str, params: str) -> float:
    from rp_handler import handler

    start = time.perf_counter()
    result = asyncio.run(handler({"input": {"action": action, "model": "flux_dev", "params": json.loads(params)}}))
    assert result["status"] == "success", result
    return time.perf_counter() - start


def fresh(*arguments: str) -> tuple[float, float]:
    """Seconds, and the peak MiB of the process or of its largest child."""
    with tempfile.TemporaryDirectory() as workspace:
        command = [sys.executable, "-m", "benchmarks.intake", *arguments]
        env = os.environ | {"LORAPOD_WORKSPACE": workspace}
        output = subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
    seconds, peak = map(float, output.split()[-2:])
    return seconds, peak


def own_peak() -> float:
    """Not ru_maxrss for this process, which starts at the size of the one that started it."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return max(int(status["VmHWM"].split()[0]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def speed(root: Path) -> bool:
    folder = root / "large"
    write_photos(folder, 1000, (4000, 3000), distinct=20)
    params = json.dumps({"dataset_path": str(folder)})
    pairs = [(fresh("inspect", params)[0], fresh("bare", str(folder))[0]) for _ in range(_PAIRS)]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    megabytes = (folder / "0.jpg").stat().st_size / 1e6
    print(f"1,000 JPEGs of 12 MP, {megabytes:.1f} MB: inspect {ours:.1f} s, Pillow {theirs:.1f} s, ratio {ratio:.2f}")
    return ratio <= SPEED_TARGET


def scaling(root: Path) -> bool:
    subprocess.run([sys.executable, "-m", "tests.support.tiny_flux", root / "model"], check=True, capture_output=True)
    for count in (1000, 10_000):
        write_photos(root / str(count), count, (64, 64), distinct=count)
    common = {"model_path": str(root / "model"), "resolution": 64, "steps": 20, "sample_prompts": []}
    met = True
    for action, repeats in (("inspect", 3), ("train", 1)):
        (few, small), (many, large) = (
            min(fresh(action, json.dumps(common | {"dataset_path": str(root / count)})) for _ in range(repeats))
            for count in ("1000", "10000")
        )
        print(f"{action}, 1,000 to 10,000 pictures: {few:.2f} s to {many:.2f} s, {small:.0f} MiB to {large:.0f} MiB")
        met &= many / few <= TIME_TARGET and large / small < MEMORY_TARGET
    return met


if __name__ == "__main__":
    if sys.argv[1:]:
        print(bare(sys.argv[2]) if sys.argv[1] == "bare" else job(*sys.argv[1:]), own_peak())
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not all([speed(Path(temporary)), scaling(Path(temporary))]))
