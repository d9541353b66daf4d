"""The job function: preset and params, dataset, weights, job file, trainer, result."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Any

from lorapod import events, gpu, scratch
from lorapod.context import Context
from lorapod.device import card_of, choose_device
from lorapod.errors import JobError, as_job_error
from lorapod.job import captioning, trainers
from lorapod.job.intake import sources_of, take_in
from lorapod.job.prepare import Checked, Prepared, check_request, job_name, with_datasets
from lorapod.job.record import Record
from lorapod.job.result import file_times, read_files, train_result
from lorapod.outputs import Outputs
from lorapod.process.child import StoppedError
from lorapod.process.supervisor import supervise
from lorapod.request import Request
from lorapod.settings import Settings
from lorapod.sources.kinds import is_link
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
        job = check_request(context.settings, model, request.params, name, context.redactor)
        folders = [Path(source) for source, _ in sources_of(job.block) if not is_link(source)]
        with scratch.job_folder(context.settings, name, folders) as folder:
            return await _run(job, folder, record, context)
    except Exception as error:
        failure = as_job_error(error)
        failure.job_name = name
        if failure is error:
            raise
        raise failure from error


async def _run(checked: Checked, folder: Path, record: Record, context: Context) -> dict[str, Any]:
    settings, outputs = context.settings, Outputs.of(checked.name, checked.process)
    record.steps_total = checked.process.train.steps
    job: Checked = checked
    # A fault of the dataset is the likeliest, so it is sought first, unless that takes a download.
    device = _ready_device(job, record, settings) if any(is_link(s) for s, _ in sources_of(job.block)) else None
    resumed_from = 0 if settings.own_trainer else outputs.newest_step()
    with contextlib.suppress(StoppedError):
        record.add(events.Phase(name="dataset"))
        block, datasets = await take_in(checked, folder / "dataset", context)
        job = await asyncio.to_thread(with_datasets, settings, checked, block, datasets)
        device = device or _ready_device(job, record, settings)

        record.add(events.Phase(name="weights"))
        order = Order(model=job.model.key, base=job.process.model, extra=trainers.extra_components(settings, job.model))
        weights = await provide_weights(settings, order, context.stop)
        with in_use(settings, weights.values()):
            _warn(record, check_weights(job.model, job.process.model, weights))
            if items := captioning.lacking(datasets, job.params.caption or "files"):
                record.add(events.Phase(name="captioning"))
                written = await captioning.write_captions(items, device, folder, context)
                record.captions = outputs.folder / "captions"
                await asyncio.to_thread(captioning.save_captions, datasets, written, record.captions)
                job = with_datasets(settings, checked, block, captioning.with_captions(datasets, written))
            launch = await asyncio.to_thread(trainers.write_launch, settings, job, device, weights, folder)
            _warn(record, job.warnings + launch.warnings)
            async with context.vram.lend(device):
                await _run_trainer(job, launch, record, context)
    result = await asyncio.to_thread(
        train_result, job, record, device=device, resumed_from=resumed_from, usd_per_hour=settings.usd_per_hour
    )
    for lora in result["loras"]:
        log.info("LoRA: %s", lora["path"])
    return result


def _ready_device(job: Checked, record: Record, settings: Settings) -> str:
    """Raises if this worker cannot run the job or keep its result."""
    trainers.require_trainer(settings)
    device, on_cpu = choose_device(job.model, job.process)
    card = card_of(device)
    if card and settings.own_trainer:  # a checkout may have another torch
        gpu.require_driver(card)
    outputs = Outputs.of(job.name, job.process)
    outputs.require_writable()
    if settings.own_trainer:
        outputs.require_unfinished()
    record.gpu = card.name if card else None
    _warn(record, on_cpu)
    return device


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
