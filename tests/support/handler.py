"""Sending requests to a worker in the test's own process."""

import asyncio
import os
import shutil

import psutil

from tests.support import ROOT
from tests.support.contract import conforming


def send(request, job_id="job-1", worker=None, updates=None, **extra):
    """Run one job through the real action table, and return its result, which must match the schema.

    Its progress is added to the list `updates`, unless the test has set up a queue for it.
    """
    # The GPU tests use this module on machines that lack the runpod SDK.
    import rp_handler
    from lorapod.worker.dispatch import Worker

    handle = (worker or Worker(rp_handler.ACTIONS)).handle
    updates = [] if updates is None else updates
    on_progress = None if "RUNPOD_WEBHOOK_POST_OUTPUT" in os.environ else updates.append
    result = asyncio.run(handle({"id": job_id, "input": request, **extra}, on_progress))
    return conforming(request, result, updates)


def train(model="flux_dev", **params):
    return send({"model": model, "params": params})


def use_upstream(monkeypatch, folder, does=""):
    """Point AI_TOOLKIT_DIR at a stand-in checkout. `does` is Python that it runs before saving."""
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests" / "support" / "upstream_run.py", folder / "run.py")
    monkeypatch.setenv("AI_TOOLKIT_DIR", str(folder))
    monkeypatch.setenv("UPSTREAM_DOES", does)
    return folder


def alive(pid):
    """Tell whether a process is running. A zombie is not."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
