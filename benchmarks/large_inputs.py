"""Measure the memory for huge pictures, and the time to choose a holdout: `python -m benchmarks.large_inputs`."""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.intake import peak_mebibytes
from lorapod.client.upload.resize import shrink_image
from lorapod.config.schema import DatasetConfig, ValidationConfig
from lorapod.data.holdout import with_holdout
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.media import images
from lorapod.data.views import View

MEMORY_TARGET = 1200  # MiB, however many threads read
TIME_TARGET = 8  # for four times the frames, where quadratic would be 16
_SIZE = (10_000, 10_000)
_THREADS = 2
_READERS = {
    "scan": lambda path: images.probe_picture(path, 10**9),
    "upload": lambda path: shrink_image(path, _SIZE, lambda _: [(1024, 1024)]),
    "train": lambda path: View(path=path, size=(1024, 1024)).read(),
}
# A kind of dataset -> the frames in one of its scenes, as a share of all frames or as a count.
_SCENES = {"four long scenes": 0.25, "bursts of five": 5}


def check_memory(folder: Path) -> bool:
    """Read a 100-megapixel RGBA PNG on several threads at once, in a fresh process for each reader."""
    path = folder / "huge.png"
    Image.new("RGBA", _SIZE, (200, 100, 50, 128)).save(path, compress_level=1)
    peaks = []
    for reader in _READERS:
        command = [sys.executable, "-m", "benchmarks.large_inputs", "--read", reader, str(path)]
        peaks.append(float(subprocess.check_output(command)))
        print(f"{reader}, {_THREADS} threads: {peaks[-1]:.0f} MiB (target {MEMORY_TARGET})")
    return max(peaks) <= MEMORY_TARGET


def look_alike_frames(count: int, scene_frames: int) -> NDArray[np.uint8]:
    """Return the thumbnail hashes of scenes that each drift slowly, with a little noise."""
    rng = np.random.default_rng(0)
    scenes = count // scene_frames
    quarters = rng.normal(128, 40, (scenes, 1, 2, 2, 3)).repeat(4, axis=2).repeat(4, axis=3)
    details = rng.normal(0, 20, (scenes, 1, 8, 8, 3))
    drift = rng.normal(0, 1, (scenes, scene_frames, 8, 8, 3)).cumsum(axis=1)
    noise = rng.normal(0, 2, drift.shape)
    return (quarters + details + drift + noise).clip(0, 255).astype(np.uint8).reshape(count, -1)


def time_holdout(count: int, scene: float) -> float:
    frames = look_alike_frames(count, round(scene * count) if scene < 1 else int(scene))
    dataset = ScannedDataset(
        settings=DatasetConfig(folder_path="frames"),
        items=[Item(name=str(number), path=Path(str(number)), size=(64, 64)) for number in range(count)],
        skipped=[],
        warnings=[],
        thumbnail_hashes={str(number): [frame.tobytes()] for number, frame in enumerate(frames)},
    )
    start = time.process_time()
    with_holdout([dataset], ValidationConfig())
    return time.process_time() - start


def check_holdout(count: int) -> bool:
    met = True
    for name, scene in _SCENES.items():
        few = time_holdout(count, scene)
        many = time_holdout(4 * count, scene)
        print(f"{name}, {count:,} to {4 * count:,} frames: {few:.2f} s to {many:.2f} s (target {TIME_TARGET} times)")
        met &= many / few <= TIME_TARGET
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=5000, help="the size of the smaller dataset, a multiple of 20")
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)  # makes this one of the fresh processes
    args = parser.parse_args()
    if args.read:
        reader, path = args.read
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(_READERS[reader], [Path(path)] * _THREADS))
        print(peak_mebibytes())
        return 0
    with tempfile.TemporaryDirectory() as folder:
        is_bounded = check_memory(Path(folder))
    scales_well = check_holdout(args.frames)
    return int(not (is_bounded and scales_well))


if __name__ == "__main__":
    sys.exit(main())
