"""The demo's request, and how its jobs are told from the user's own."""

import functools
import threading
from pathlib import Path, PurePath
from typing import Any

from lorapod.client import Job
from lorapod.demo.request import demo_request, write_demo

_DEMO_FOLDERS = {"model_path": ("demo", "model"), "dataset_path": ("demo", "toadstools")}
_WRITING = threading.Lock()


def is_demo(job: Job) -> bool:
    """Return whether a job trains the demo's toy model on its toadstools, from the console or the command line."""
    params = job.request.get("params") or {}
    return all(PurePath(str(params.get(key))).parts[-2:] == parts for key, parts in _DEMO_FOLDERS.items())


def offline_demo_request(folder: Path, output: Path) -> dict[str, Any]:
    """Write the demo's files under `folder`, and return a request that needs no key and sends nothing to a store."""
    with _WRITING:
        _write_once(folder)
    request = demo_request(folder)
    request["params"] |= {"output_path": str(output), "store": str(output)}
    return request


@functools.cache
def _write_once(folder: Path) -> None:
    """Write the files for the first visit only, as another tab's check or a running demo may be reading them."""
    write_demo(folder)
