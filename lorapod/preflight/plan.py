"""Planning a job outside the trainer, in order to refuse it early or to quote it.

The trainer makes its own plan with the same planner.
"""

import asyncio
import contextlib
import pickle
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import is_stock
from lorapod.config.distilled import previewed_distilled
from lorapod.config.single_files import file_sources
from lorapod.core.clock import Clock
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.settings import Settings
from lorapod.core.short_cache import ShortCache
from lorapod.formats.model_file import ModelFile
from lorapod.hardware.machine import Machine
from lorapod.models import Model
from lorapod.planning import shared_cache
from lorapod.planning.job_plan import plan_without_cache, plan_workload, transformer_config, workload_of
from lorapod.planning.planner import PlanResult, make_plan
from lorapod.planning.precompile import PrecompileTask
from lorapod.planning.workload import Workload
from lorapod.preflight.validate import CheckedJob, PreparedJob
from lorapod.weights.resolve import distilled_part, find_all, found_files, parts_of
from lorapod.weights.single_file import read_remote_files

_RECENT_PLANS = ShortCache(Clock())
# These differ between an app's customers, and reach the planner only through a workload's buckets and previews.
_UNPLANNED_KEYS: dict[str, Any] = {
    "training_folder": True,
    "trigger_word": True,
    "datasets": {"__all__": {"folder_path", "default_caption"}},
    "sample": {"samples", "prompts"},
}


def local_weights(settings: Settings, job: CheckedJob) -> dict[str, Path]:
    """Return the job's components that are on this machine already."""
    parts = parts_of(settings, job.model, job.process.model)
    if previewed_distilled(job.model, job.process):
        with contextlib.suppress(JobError):  # a job can do without it
            parts.append(distilled_part(settings, job.model, job.process.model))
    sources = file_sources(job.model, job.process.model)
    find_all(part for part in parts if part.name in sources)  # raises if a path leads to no file
    fitting = found_files(settings, job.model, job.process.model)  # a cached file may be for another model
    paths = {part.name: part.find() for part in parts if part.name not in sources or sources[part.name] in fitting}
    return {name: path for name, path in paths.items() if path}


def remote_files(settings: Settings, job: CheckedJob) -> tuple[dict[str, ModelFile], list[str]]:
    """Check the headers of the job's single files that are links or Hub files. Return them, and any warnings."""
    sources = file_sources(job.model, job.process.model)
    return read_remote_files(job.model, sources, hub_token=hf_token(), allow_private=settings.allow_private_urls)


def with_file_sizes(model: Model, files: Mapping[str, ModelFile]) -> Model:
    """Return the model with the download sizes of these files in place of the stock ones."""
    gigabytes = {name: file.header.file_bytes / 1e9 for name, file in files.items()}
    return replace(model, components={**model.components, **gigabytes})


def plan_before_download(settings: Settings, job: PreparedJob, machine: Machine) -> PrecompileTask | None:
    """Plan a GPU job before its weights are downloaded, and return what could be compiled meanwhile.

    Raise if the weights' sizes are known and the job cannot fit. A fine-tune that is not here yet is assumed to have
    the stock model's sizes, as nearly all do, but is not refused on that assumption.
    """
    if machine.is_cpu:
        return None
    weights = local_weights(settings, job)
    try:
        workload = workload_of(job.model, job.process, job.datasets, weights, {})
        fit = plan_workload(settings, workload, machine)
    except JobError:
        if "transformer" in weights or is_stock(job.model, job.process.model):
            raise
        return None
    return PrecompileTask(fit, transformer_config(job.model, weights))


def plan_for_elsewhere(workload: Workload, machine: Machine) -> PlanResult:
    """Plan a job for a remote worker. Jobs with equal settings and buckets share one search."""
    others = {field.name: getattr(workload, field.name) for field in fields(workload) if field.name != "architecture"}
    others |= {"model": workload.model.key, "process": workload.process.model_dump(exclude=_UNPLANNED_KEYS)}
    key = (pickle.dumps(workload.architecture), repr([others, workload.previews_on_distilled, machine]))
    fit = _RECENT_PLANS.get(key, lambda: plan_without_cache(workload, machine))
    return replace(fit, workload=workload)


async def plan_with_shared_cache(settings: Settings, workload: Workload, machine: Machine) -> PlanResult:
    """Plan a job, after fetching the compile cache that it could use, since a cache makes compiling cheaper."""
    if_cached = await asyncio.to_thread(make_plan, replace(workload, compile_cached=True), machine)
    await _fetch_compile_cache(settings, if_cached)
    fit = await asyncio.to_thread(plan_workload, settings, workload, machine)
    # A job with no cache may compile fewer kinds of graph, and so has stored its cache under another name.
    if fit.plan != if_cached.plan:
        await _fetch_compile_cache(settings, fit)
    return fit


async def _fetch_compile_cache(settings: Settings, fit: PlanResult) -> None:
    cache = shared_cache.compile_cache(settings, fit.workload, fit.plan)
    if fit.plan.compile and not cache.is_file():
        await shared_cache.fetch(settings, cache)
