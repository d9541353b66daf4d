import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def eventually(condition, seconds=120):
    """Wait for something that another process does. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
