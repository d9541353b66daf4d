"""Measure how fast a dataset is read, and how that scales with its size: `python -m benchmarks.intake`.

Every timing is of a fresh process, and leaves out its imports.
"""

import argparse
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

SPEED_TARGET = 1.2  # times the seconds of a bare Pillow loop
MEMORY_TARGET = 1.5  # for ten times the pictures
TIME_TARGET = 11  # for ten times the pictures: linear, with some room for noise
_PAIRS = 5


def write_photos(folder: Path, count: int, size: tuple[int, int], distinct: int) -> None:
    """Write captioned crops of a real photo, with sensor noise. All after the first `distinct` are hard links."""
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


def time_pillow(folder: str) -> float:
    """Time a bare Pillow loop that only decodes the photos."""

    def decode(path: Path) -> None:
        with Image.open(path) as image:
            image.draft("RGB", (64, 64))  # an eighth, the most that JPEG allows
            image.load()

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(decode, Path(folder).glob("*.jpg")))
    return time.perf_counter() - start


def time_action(action: str, params: str) -> float:
    from rp_handler import handler

    start = time.perf_counter()
    result = asyncio.run(handler({"input": {"action": action, "model": "flux_dev", "params": json.loads(params)}}))
    assert result["status"] == "success", result
    return time.perf_counter() - start


def in_fresh_process(*arguments: str) -> tuple[float, float]:
    """Run one timing in a new process. Return its seconds, and the peak MiB of the process or of its largest child."""
    with tempfile.TemporaryDirectory() as workspace:
        command = [sys.executable, "-m", "benchmarks.intake", "--time", *arguments]
        env = os.environ | {"LORAPOD_WORKSPACE": workspace}
        output = subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
    seconds, peak = map(float, output.split()[-2:])
    return seconds, peak


def peak_mebibytes() -> float:
    """Return the peak memory of this process or of its largest child."""
    # This process's ru_maxrss is no use, because it starts at the size of the parent process.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    own_kib = int(status["VmHWM"].split()[0])
    child_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return max(own_kib, child_kib) / 1024


def check_speed(root: Path) -> bool:
    """Compare `inspect` with a bare Pillow loop on large photos. Return whether the target is met."""
    folder = root / "large"
    write_photos(folder, 1000, (4000, 3000), distinct=20)
    params = json.dumps({"dataset_path": str(folder)})
    pairs = [(in_fresh_process("inspect", params)[0], in_fresh_process("bare", str(folder))[0]) for _ in range(_PAIRS)]
    ratio = statistics.median(inspect / pillow for inspect, pillow in pairs)
    inspect, pillow = (statistics.median(times) for times in zip(*pairs, strict=True))
    megabytes = (folder / "0.jpg").stat().st_size / 1e6
    print(
        f"1,000 JPEGs of 12 MP, {megabytes:.1f} MB each: inspect {inspect:.1f} s, Pillow {pillow:.1f} s, "
        f"ratio {ratio:.2f} (target {SPEED_TARGET})"
    )
    return ratio <= SPEED_TARGET


def check_scaling(root: Path) -> bool:
    """Compare the time and the memory for 1,000 and 10,000 small pictures. Return whether the targets are met."""
    subprocess.run([sys.executable, "-m", "tests.support.tiny_flux", root / "model"], check=True, capture_output=True)
    for count in (1000, 10_000):
        write_photos(root / str(count), count, (64, 64), distinct=count)
    common = {"model_path": str(root / "model"), "resolution": 64, "steps": 20, "sample_prompts": []}

    def fastest_run(action: str, count: int, repeats: int) -> tuple[float, float]:
        params = json.dumps(common | {"dataset_path": str(root / str(count))})
        return min(in_fresh_process(action, params) for _ in range(repeats))

    met = True
    for action, repeats in (("inspect", 3), ("train", 1)):
        few_seconds, few_mib = fastest_run(action, 1000, repeats)
        many_seconds, many_mib = fastest_run(action, 10_000, repeats)
        print(
            f"{action}, 1,000 to 10,000 pictures: {few_seconds:.2f} s to {many_seconds:.2f} s, "
            f"{few_mib:.0f} MiB to {many_mib:.0f} MiB"
        )
        met &= many_seconds / few_seconds <= TIME_TARGET and many_mib / few_mib < MEMORY_TARGET
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)  # makes this one of the fresh processes
    parser.add_argument("--speed-only", action="store_true", help="leave out the check of scaling")
    args = parser.parse_args()
    if args.time:
        action, argument = args.time
        seconds = time_pillow(argument) if action == "bare" else time_action(action, argument)
        print(seconds, peak_mebibytes())
        return 0
    with tempfile.TemporaryDirectory() as folder:
        is_fast = check_speed(Path(folder))
        scales_well = args.speed_only or check_scaling(Path(folder))
    return int(not (is_fast and scales_well))


if __name__ == "__main__":
    sys.exit(main())
