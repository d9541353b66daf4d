"""The `inspect` and `plan` actions. They check and quote a job, but train nothing and fetch no weights."""

import asyncio
import contextlib
import uuid
from typing import Any

from lorapod.config.request import Request
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.data.report import dataset_report
from lorapod.hardware.device import choose_device
from lorapod.hardware.gpu_table import LIST_PRICES, named_gpu
from lorapod.hardware.machine import Machine, named_machine, this_machine
from lorapod.preflight.dataset import fetch_and_scan
from lorapod.preflight.quote import USUAL_DATASET, quote_job
from lorapod.preflight.validate import CheckedJob, PreparedJob, check_request, job_name, with_datasets
from lorapod.run_state import scratch
from lorapod.runpod_api.price import NoPriceError, catalog_price, find_price
from lorapod.worker.context import Context
from lorapod.worker.train.captions import lacking


async def inspect(request: Request, context: Context) -> dict[str, Any]:
    model, params, settings = request.known_model(), request.params, context.settings
    job = check_request(settings, model, params, job_name(model, params, context.job_id), context.redactor)
    datasets = (await read_dataset(job, context)).datasets
    report = await asyncio.to_thread(dataset_report, model, datasets, items=True, will_caption=job.will_caption)
    if count := len(lacking(datasets, params.caption or "files")):
        report["warnings"].append(f"train will write {count:,} caption(s) with {settings.caption_model}.")
    return {"dataset": report}


async def read_dataset(job: CheckedJob, context: Context) -> PreparedJob:
    """Fetched and checked, with its previews. What was fetched is gone again on return."""
    with scratch.job_folder(context.settings, f"inspect-{uuid.uuid4().hex}", [], keep=False) as folder:
        try:
            block, datasets = await fetch_and_scan(job, folder / "dataset", context.settings, context.stop)
            return await asyncio.to_thread(with_datasets, context.settings, job, block, datasets)
        except StoppedError:
            raise JobError("dataset", "The worker was stopped before it had read the dataset: send it again.") from None


async def plan(request: Request, context: Context) -> dict[str, Any]:
    model, params, settings = request.known_model(), request.params, context.settings
    job = check_request(settings, model, params, job_name(model, params, context.job_id), context.redactor)
    machine, warnings = _machine(job), []
    default_folder = settings.workspace / "dataset"
    folders = [dataset.folder_path for dataset in job.process.datasets]
    if params.dataset_files is not None or folders != [str(default_folder)] or default_folder.exists():
        job = await read_dataset(job, context)
    else:
        warnings.append(f"There is no dataset, so this is for {USUAL_DATASET}.")
    price = await asyncio.to_thread(_price, settings, machine, is_named=params.gpu is not None)
    return await quote_job(settings, job, machine, price, warnings)


def _machine(job: CheckedJob) -> Machine:
    if job.params.gpu is not None:
        return named_machine(named_gpu(job.params.gpu), job.params.gpu_count or 1)
    if job.params.gpu_count is not None:
        raise JobError("invalid_request", "params.gpu_count counts the cards that params.gpu names: set that too.")
    try:
        return this_machine(choose_device(job.model, job.process)[0])
    except JobError as error:
        raise JobError(
            error.code, f'{error} To plan for a card that is not here, set params.gpu (--gpu), such as "H100".'
        ) from None


def _price(settings: Settings, machine: Machine, *, is_named: bool) -> tuple[float | None, str | None]:
    with contextlib.suppress(NoPriceError):
        price = catalog_price(settings, machine.card.name, machine.cards, 1) if is_named else find_price(settings, 1)
        return price.usd_per_hour, price.source
    listed = machine.card.usd_per_second
    return (round(listed * 3600 * machine.cards, 4), LIST_PRICES) if listed else (None, None)
