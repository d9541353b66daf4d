"""The job function: preset and params, dataset, weights, job file, trainer, result."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from lorapod import events, gpu, scratch
from lorapod.context import Context
from lorapod.device import choose_device, cuda_index
from lorapod.errors import JobError, as_job_error
from lorapod.job import trainers
from lorapod.job.prepare import Prepared, job_name, prepare
from lorapod.job.record import Record
from lorapod.job.result import file_times, read_files, train_result
from lorapod.outputs import Outputs
from lorapod.process.supervisor import supervise
from lorapod.request import Request
from lorapod.weights.child import Order
from lorapod.weights.fit import check_weights
from lorapod.weights.places import in_use
from lorapod.weights.provide import provide_weights

log = logging.getLogger(__name__)


async def train(request: Request, context: Context) -> dict[str, Any]:
    model = request.known_model()
    name = job_name(model, request.params, context.job_id)
    record = Record(name, context.on_progress)
    try:
        job = await asyncio.to_thread(prepare, context.settings, model, request.params, name, context.redactor)
        return await _run(job, record, context)
    except Exception as error:
        failure = as_job_error(error)
        failure.job_name = name
        if failure is error:
            raise
        raise failure from error


async def _run(job: Prepared, record: Record, context: Context) -> dict[str, Any]:
    settings, outputs = context.settings, Outputs.of(job.name, job.process)
    trainers.require_trainer(settings)
    device, on_cpu = choose_device(job.model, job.process)
    card = None if device == "cpu" else gpu.read_gpu(cuda_index(device))
    if card and settings.own_trainer:  # a checkout may have another torch
        gpu.require_driver(card)
    record.steps_total = job.process.train.steps
    _warn(record, job.warnings + on_cpu)

    datasets = [Path(dataset.folder_path) for dataset in job.process.datasets]
    with scratch.job_folder(settings, job.name, datasets) as folder:
        outputs.require_writable()
        if settings.own_trainer:
            outputs.require_unfinished()
        resumed_from = 0 if settings.own_trainer else outputs.newest_step()

        record.add(events.Phase(name="weights"))
        order = Order(model=job.model.key, base=job.process.model, extra=trainers.extra_components(settings, job.model))
        weights = await provide_weights(settings, order, context.stop)
        if weights is not None:
            with in_use(settings, weights.values()):
                _warn(record, check_weights(job.model, job.process.model, weights))
                launch = trainers.write_launch(settings, job, device, weights, folder)
                _warn(record, launch.warnings)
                async with context.vram.lend(device):
                    await _run_trainer(job, launch, record, context)
        result = await asyncio.to_thread(
            train_result,
            job,
            record,
            device=device,
            card=card,
            resumed_from=resumed_from,
            usd_per_hour=settings.usd_per_hour,
        )
    for lora in result["loras"]:
        log.info("LoRA: %s", lora["path"])
    return result


async def _run_trainer(job: Prepared, launch: trainers.Launch, record: Record, context: Context) -> None:
    own = context.settings.own_trainer
    record.add(events.Phase(name="starting" if own else "training"))
    outputs = Outputs.of(job.name, job.process)
    earlier = file_times(outputs)
    ending = await supervise(launch.command, on_event=record.add, stop=context.stop, env=launch.env, cwd=launch.cwd)
    if not own:
        read_files(job, record, earlier, exited_cleanly=ending.returncode == 0)
    if record.saved and record.saved.final:
        if ending.returncode != 0 and not ending.stopped:  # say, killed during the last previews
            _warn(record, [f"The LoRA is complete, but the trainer did not end cleanly. {ending.error('It')}"])
    elif not ending.stopped:
        failure = (
            JobError(record.failure.code, record.failure.message) if record.failure else ending.error("The trainer")
        )
        if record.saved:
            raise JobError(failure.code, f"{failure} The save of step {record.saved.step} is in {outputs.folder}.")
        raise failure


def _warn(record: Record, warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
    record.warnings += warnings
