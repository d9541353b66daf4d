"""Plans and quotes of the models' default jobs, from the worker's own `plan` action."""

import asyncio
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator

import rp_handler
from lorapod.core.results import Result
from lorapod.models import MODELS
from lorapod.models.default_jobs import QUOTED_GPU, DefaultJob
from lorapod.worker.dispatch import Worker

_GPU_OF_SIZE = {12: "RTX 4070 Ti", 16: "RTX A4000", 24: "RTX 4090", 48: "RTX A6000", 80: "H100"}


@functools.cache
def planned(key: str, kind: str, gpu: str, *, score: bool = True) -> Result | None:
    """Plan the default job in which a model learns this kind. Return None if it does not fit the GPU."""
    params = {"gpu": gpu, "config": {"sample": {"score": score}}}
    if kind == "edit":
        params["control_path"] = "before"  # with no dataset, this only says that each item has one control
    request = {"id": "estimate", "input": {"action": "plan", "model": key, "params": params}}
    with _empty_machine():
        result = asyncio.run(Worker(rp_handler.ACTIONS).handle(request))
    if result["status"] == "success":
        return result
    if result["code"] == "out_of_memory":
        return None
    raise RuntimeError(f"{key} cannot be planned for an {gpu}: {result['error']}")


@functools.cache
def default_jobs() -> dict[tuple[str, str], DefaultJob]:
    return {(key, kind): _default_job(key, kind) for key, model in MODELS.items() for kind in model.kinds}


def _default_job(key: str, kind: str) -> DefaultJob:
    result = planned(key, kind, QUOTED_GPU)
    if result is None:
        raise RuntimeError(f"The default job of {key} does not fit an {QUOTED_GPU}.")
    quote = result["quote"]
    min_vram_gb = next(size for size, gpu in _GPU_OF_SIZE.items() if _fits_safely(planned(key, kind, gpu)))
    return DefaultJob(min_vram_gb=min_vram_gb, seconds=round(quote["seconds"]), usd=round(quote["usd"], 2))


def _fits_safely(result: Result | None) -> bool:
    if result is None:
        return False
    plan = result["plan"]
    return max(plan["estimated_peak_bytes"].values()) <= plan["budget_bytes"]


@contextlib.contextmanager
def _empty_machine() -> Iterator[None]:
    """Hide this computer's keys, weights and timings, so that the figures come out the same everywhere."""
    original = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.clear()
        os.environ.update(HOME=folder, LORAPOD_WORKSPACE=folder, LORAPOD_VOLUME=folder, HF_HUB_OFFLINE="1")
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)
