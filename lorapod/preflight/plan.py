"""A job's plan on the worker. The trainer makes its own with the same function; this one refuses early, and
fetches what the plan will need."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import is_stock
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.hardware.machine import Machine
from lorapod.planning import shared_cache
from lorapod.planning.job_plan import fit_job, transformer_config, workload_of
from lorapod.planning.planner import PlanResult, make_plan
from lorapod.planning.precompile import PrecompileTask
from lorapod.planning.upstream import peer_values
from lorapod.planning.workload import Workload
from lorapod.preflight.validate import CheckedJob, PreparedJob
from lorapod.weights.download_task import RecoveryTask, provide_weights
from lorapod.weights.resolve import parts_of


@dataclass(frozen=True)
class WorkerPlan:
    fit: PlanResult | None = None  # for our trainer
    weights: Mapping[str, Path] = field(default_factory=dict)  # that the plan adds
    peer_values: Mapping[str, Any] = field(default_factory=dict)


def local_weights(settings: Settings, job: CheckedJob) -> dict[str, Path]:
    found = {part.name: part.find() for part in parts_of(settings, job.model, job.process.model)}
    return {name: path for name, path in found.items() if path}


def plan_early(settings: Settings, job: PreparedJob, machine: Machine) -> PrecompileTask | None:
    """Plan a GPU job before its weights are downloaded. Raises if their sizes are known, and cannot fit.

    A fine-tune that is not here yet is taken to have the stock model's sizes, as nearly all do.
    """
    if machine.is_cpu or not settings.own_trainer:
        return None
    weights = local_weights(settings, job)
    try:
        fit = fit_job(settings, workload_of(job.model, job.process, job.datasets, weights, {}), machine)
    except JobError:
        if "transformer" in weights or is_stock(job.model, job.process.model):
            raise
        return None
    return PrecompileTask(fit, transformer_config(job.model, weights))


async def plan_for(settings: Settings, workload: Workload, machine: Machine, stop: asyncio.Event) -> WorkerPlan:
    if not settings.own_trainer:
        return WorkerPlan(peer_values=await asyncio.to_thread(peer_values, workload, machine))
    fit = await plan_with_shared_cache(settings, workload, machine)
    source = fit.plan.recovery_adapter
    return WorkerPlan(fit, await provide_weights(settings, RecoveryTask(adapter=source), stop) if source else {})


async def plan_with_shared_cache(settings: Settings, workload: Workload, machine: Machine) -> PlanResult:
    warm = await asyncio.to_thread(make_plan, replace(workload, compile_cached=True), machine)
    if warm.plan.compile and not (cache := shared_cache.compile_cache(settings, workload, warm.plan)).is_file():
        await shared_cache.fetch(settings, cache)
    return await asyncio.to_thread(fit_job, settings, workload, machine)
