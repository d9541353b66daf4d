"""A cold `list_models` beside a bare `import runpod`, the time to refuse a request, and `lorapod --help`.

`python -m benchmarks.startup`
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.5
HELP_SECONDS = 0.5
_PAIRS = 15
_HANDLER = Path(__file__).parent.parent / "rp_handler.py"


def cold_run(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def help_seconds() -> list[float]:
    """The installed command, in a new process each time."""
    return [cold_run(str(Path(sys.executable).with_name("lorapod")), "--help")[0] for _ in range(_PAIRS)]


def slowest_refusal() -> float:
    """In a worker that has started but run no job."""
    from rp_handler import handler

    seconds = []
    with tempfile.TemporaryDirectory() as empty:
        for params in ({"steps": "ten"}, {"lr": 1}, {"dataset_path": "/no/such/folder"}, {"dataset_path": empty}):
            start = time.perf_counter()
            assert asyncio.run(handler({"input": {"params": params}}))["status"] == "error"
            seconds.append(time.perf_counter() - start)
    return max(seconds)


if __name__ == "__main__":
    request = json.dumps({"input": {"action": "list_models"}})
    pairs = [(cold_run(str(_HANDLER), "--test_input", request), cold_run("-c", "import runpod")) for _ in range(_PAIRS)]
    ratios = []
    for index, unit in enumerate(("s", "MiB")):
        ours, bare = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
        ratios.append(statistics.median(first[index] / second[index] for first, second in pairs))
        print(
            f"list_models {ours:.2f} {unit}, import runpod {bare:.2f} {unit}: ratio {ratios[-1]:.2f}; target {TARGET}"
        )
    refusal = slowest_refusal()
    print(f"slowest refusal {refusal:.3f} s; target 1")
    helped = statistics.median(runs := help_seconds())
    print(f"lorapod --help {helped:.2f} s ({min(runs):.2f} to {max(runs):.2f}); target {HELP_SECONDS}")
    sys.exit(max(ratios) > TARGET or refusal > 1 or helped > HELP_SECONDS)
