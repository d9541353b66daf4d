"""The stages that find a request's base weights, plan it, and run it in the generating process."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lorapod.bootstrap import trainer
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError, Reason
from lorapod.formats import events
from lorapod.formats.generation import Base, GenerationPlan, GenerationTask, PictureTask, Placement
from lorapod.formats.generation_events import Generated
from lorapod.hardware import nvml
from lorapod.hardware.device import gpu_of_device
from lorapod.hardware.machine import Machine
from lorapod.planning.generation import leaner_plan, plan_generation
from lorapod.planning.generation_workload import GenerationWorkload, generation_workload
from lorapod.planning.planner import budget_of
from lorapod.preflight.generation.check import CheckedGeneration
from lorapod.preflight.generation.loras import check_headers
from lorapod.preflight.generation.pictures import LocalFiles
from lorapod.preflight.generation.quote import plan_warnings
from lorapod.preflight.generation.weights import GenerationWeights, download
from lorapod.process.task import run_task
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.download_task import RecoveryTask, provide_weights
from lorapod.worker.generate.session import GenerateSession
from lorapod.worker.warm import KnownWeights


async def provide_base(
    session: GenerateSession,
    checked: CheckedGeneration,
    files: LocalFiles,
    pictures: Sequence[PictureTask],
    device: str,
) -> KnownWeights:
    """Return the base weights, and keep them from eviction until the request ends.

    Those that are loaded are not checked again, and the generating process then checks the LoRAs.
    """
    warm = session.context.warm
    wanted = GenerationWeights.of(checked)
    known = warm.loaded_weights(wanted)
    if known is None:
        found = await asyncio.to_thread(wanted.find, session.settings)
        config = wanted.known_config(found)
        await asyncio.to_thread(check_headers, checked.model, checked.stacks, files.loras, config)
        await _prepare_device(session, device)
        if config is not None and device != "cpu":  # to refuse what cannot fit before its download
            workload = await asyncio.to_thread(generation_workload, checked.model, checked.process, found, pictures)
            await asyncio.to_thread(plan_generation, workload, await warm.idle_machine(device))
        if warm.generator.placement_of(wanted.model, found) is None:
            await warm.unload()  # an eviction frees no disk space while a process has the files open
        paths = await _fetch_weights(session, wanted, found)
        warnings = await asyncio.to_thread(wanted.check, paths)
        known = KnownWeights(model=wanted.model, description=wanted, paths=paths, warnings=warnings)
        warm.weights = known
    session.cleanup.enter_context(in_use(session.settings, known.paths.values()))
    session.progress.warn(*known.warnings)
    return known


async def generate_pictures(
    session: GenerateSession,
    checked: CheckedGeneration,
    weights: KnownWeights,
    pictures: Sequence[PictureTask],
    device: str,
    on_picture: Callable[[int], None],
) -> None:
    """Plan and generate the pictures. If the GPU runs out of memory, the rest are generated with a leaner plan."""
    warm = session.context.warm
    progress = session.progress
    if warm.generator.loaded is None:
        await _wait_for_trainer(session)
    machine = await warm.idle_machine(device)
    workload = await asyncio.to_thread(generation_workload, checked.model, checked.process, weights.paths, pictures)
    loaded = warm.generator.placement_of(weights.model, weights.paths)
    plan = await _plan(weights, workload, machine, loaded)
    while True:
        progress.plan = plan
        progress.was_loaded = plan.placement == loaded
        progress.warn(*plan_warnings(checked, plan))
        try:
            await _run_task(session, checked, weights.paths, plan, pictures, on_picture)
            return
        except JobError as error:
            if error.reason != Reason.GPU_OUT_OF_MEMORY:
                raise
            leaner = await asyncio.to_thread(leaner_plan, workload, machine, plan)
            if leaner is None:
                raise
        progress.warn("The GPU ran out of memory, so the request went on with a plan that needs less.")
        loaded = None  # That error has ended the process.
        plan = leaner
        weights.plan = plan
        weights.overestimated_bytes = budget_of(machine) - plan.budget_bytes


async def _prepare_device(session: GenerateSession, device: str) -> None:
    """Check the driver, and start the trainer's install or its process, which then get ready during the download."""
    context = session.context
    gpu = gpu_of_device(device)
    if gpu:
        nvml.require_driver(gpu)
    context.installation.start(session.settings)
    context.standby.prepare(session.settings)
    if gpu and not gpu.reports_memory:  # only torch can measure such a GPU
        await _wait_for_trainer(session)


async def _wait_for_trainer(session: GenerateSession) -> None:
    if not trainer.is_installed():
        session.progress.start_phase("installing")
        await session.context.installation.wait(session.settings)


async def _fetch_weights(
    session: GenerateSession, wanted: GenerationWeights, found: dict[str, Path]
) -> dict[str, Path]:
    session.progress.start_phase("weights")
    parts = await asyncio.to_thread(wanted.parts, session.settings)
    if all(part.name in found and not part.link for part in parts):  # a link's file may have been replaced
        return found
    try:
        return await run_task(download, wanted, what="The weights download", code="weights", stop=session.context.stop)
    except JobError as error:
        if wanted.is_distilled and "transformer" not in found and error.code == "weights":
            fix = f"To generate on the model that is trained instead, set {param_name('distilled')} to false."
            raise error.followed_by(fix) from None
        raise


async def _plan(
    weights: KnownWeights, workload: GenerationWorkload, machine: Machine, loaded: Placement | None
) -> GenerationPlan:
    """Return the latest plan again if the work has the same sizes, and otherwise search for one."""
    if weights.plan and weights.planned_for == (workload, machine) and weights.plan.placement == loaded:
        return weights.plan
    plan = None
    if weights.overestimated_bytes:  # or each request would reload the model to run out of memory again
        smaller = replace(machine, free_bytes=machine.free_bytes - weights.overestimated_bytes)
        with contextlib.suppress(JobError):
            plan = await asyncio.to_thread(plan_generation, workload, smaller, loaded)
    weights.plan = plan or await asyncio.to_thread(plan_generation, workload, machine, loaded)
    weights.planned_for = (workload, machine)
    return weights.plan


async def _run_task(
    session: GenerateSession,
    checked: CheckedGeneration,
    paths: Mapping[str, Path],
    plan: GenerationPlan,
    pictures: Sequence[PictureTask],
    on_picture: Callable[[int], None],
) -> None:
    """Generate those of the pictures that are still missing."""
    context = session.context
    progress = session.progress
    indexes = [index for index in range(len(pictures)) if index not in progress.sampling_seconds]

    def on_event(event: events.Event) -> None:
        match event:
            case events.Phase():
                progress.start_phase(event.name)
            case events.Warned():
                progress.warn(event.message)
            case Generated():
                progress.add_picture(indexes[event.index], event.seconds)
                on_picture(indexes[event.index])

    weights = dict(paths)
    if plan.placement.recovery_adapter:
        recovery = RecoveryTask(adapter=plan.placement.recovery_adapter)
        adapter = await provide_weights(session.settings, recovery, context.stop)
        session.cleanup.enter_context(in_use(session.settings, adapter.values()))
        weights |= adapter
    task = GenerationTask(
        base=Base(model=checked.model.key, weights=weights, plan=plan),
        pictures=tuple(pictures[index] for index in indexes),
        match_target_res=checked.process.model.model_kwargs.match_target_res,
        max_pixels=session.settings.limits.pixels,
    )
    await context.warm.generate(
        session.settings, task, on_event, context.stop, lambda: context.deadline.seconds_left() + 1
    )
