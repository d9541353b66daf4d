"""The `inspect` and `plan` actions. They check and quote a job, but train nothing and fetch no weights."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from lorapod.config.request import Request
from lorapod.core.cancellation import StoppedError
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.settings import Settings
from lorapod.core.units import format_count
from lorapod.data.bad_files import BadFilesError
from lorapod.data.captions.auto_captions import items_to_caption
from lorapod.data.export import export_items, require_new_folder
from lorapod.data.report import dataset_report
from lorapod.hardware.device import choose_device
from lorapod.hardware.gpu_table import LIST_PRICES, find_gpu_spec
from lorapod.hardware.machine import Machine, assumed_machine, this_machine
from lorapod.hardware.nvml import mig_profile
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.preflight.quote import USUAL_DATASET, quote_job
from lorapod.preflight.starting_lora import with_starting_lora
from lorapod.preflight.validate import CheckedJob, PreparedJob, check_request, job_name, with_datasets
from lorapod.run_state import scratch
from lorapod.runpod_api.price import NoPriceError, catalog_price, find_price
from lorapod.worker.context import Context


async def inspect(request: Request, context: Context, save_to: Path | None = None) -> Result:
    """Read the request's dataset, and describe every item in it. With `save_to`, also write the items there."""
    checked = _check(request, context)
    if save_to:
        require_new_folder(save_to, [source for source, _ in sources_of(checked.block)])
    describe = functools.partial(dataset_report, checked.model, items=True, will_caption=checked.will_caption)
    try:
        async with _reading_dataset(checked, context) as job:
            if save_to:
                await asyncio.to_thread(export_items, job.model, job.process, job.datasets, save_to)
    except BadFilesError as error:
        if error.datasets:
            error.dataset_report = await asyncio.to_thread(describe, checked.process, error.datasets)
        raise
    report = await asyncio.to_thread(describe, job.process, job.datasets)
    count = len(items_to_caption(job.datasets, job.params.caption))
    if count:
        captions = format_count(count, "caption")
        report["warnings"].append(f"The job will generate {captions} with {context.settings.caption_model}.")
    return {"dataset": report}


async def plan(request: Request, context: Context) -> Result:
    """Return the plan that `train` would make, with a quote of its time and cost."""
    settings = context.settings
    job = _check(request, context)
    if job.params.gpu is None:
        await context.warm.unload()  # `train` would have that memory
    machine = _machine_for(job)
    job, warnings = await _read_starting_lora(job, context)
    if _has_dataset(settings, job):
        async with _reading_dataset(job, context) as prepared:
            job = prepared
    else:
        warnings.append(f"There is no dataset, so the quote is for {USUAL_DATASET}.")
    price, price_warnings = await price_for_quote(settings, machine, is_named=job.params.gpu is not None)
    return await quote_job(settings, job, machine, price, warnings + price_warnings)


async def price_for_quote(
    settings: Settings, machine: Machine, *, is_named: bool
) -> tuple[tuple[float | None, str | None], list[str]]:
    """Return the machine's price in dollars an hour with its source, and a warning if a GPU has none."""
    try:
        return await asyncio.to_thread(_hourly_price, settings, machine, is_named=is_named), []
    except NoPriceError as error:
        return (None, None), [] if machine.is_cpu else [_no_price_warning(machine, error)]


def _check(request: Request, context: Context) -> CheckedJob:
    model = request.known_model()
    name = job_name(model, request.params, context.job_id)
    return check_request(context.settings, model, request.params, name, context.redactor)


def _has_dataset(settings: Settings, job: CheckedJob) -> bool:
    """Tell whether the request names a dataset, or the default dataset folder exists."""
    default_folder = settings.workspace / "dataset"
    folders = [dataset.folder_path for dataset in job.process.datasets]
    return job.params.dataset_files is not None or folders != [str(default_folder)] or default_folder.exists()


@contextlib.asynccontextmanager
async def _reading_dataset(job: CheckedJob, context: Context) -> AsyncIterator[PreparedJob]:
    """Fetch and check the dataset, and choose the previews. The fetched files are deleted after the block."""
    with scratch.job_folder(context.settings, f"inspect-{uuid.uuid4().hex}", [], keep=False) as folder:
        try:
            block, datasets = await fetch_and_scan(job, folder / "dataset", context.settings, context.stop)
            yield await asyncio.to_thread(with_datasets, context.settings, job, block, datasets)
        except StoppedError:
            raise JobError(
                "dataset", "The worker was stopped before it had read the dataset. Send the request again."
            ) from None


async def _read_starting_lora(job: CheckedJob, context: Context) -> tuple[CheckedJob, list[str]]:
    """Check the LoRA that the job starts from, and give the job its rank. Return warnings too."""
    if not any(job.process.network.pretrained_lora_path):
        return job, []
    with scratch.job_folder(context.settings, f"inspect-{uuid.uuid4().hex}", [], keep=False) as folder:
        try:
            return await with_starting_lora(context.settings, job, folder, context.stop)
        except StoppedError:
            raise JobError(
                "weights", "The worker was stopped before it had read the starting LoRA. Send the request again."
            ) from None


def _machine_for(job: CheckedJob) -> Machine:
    """Describe a machine with the GPU that the request names, or else this machine."""
    if job.params.gpu is not None:
        return assumed_machine(find_gpu_spec(job.params.gpu), job.params.gpu_count or 1)
    if job.params.gpu_count is not None:
        raise JobError("invalid_request", "params.gpu_count needs params.gpu. Set both, or remove params.gpu_count.")
    try:
        device, _ = choose_device(job.model, job.process)
        return this_machine(device)
    except JobError as error:
        raise JobError(
            error.code, f'{error} To plan for another machine, set params.gpu (--gpu) to a GPU such as "H100".'
        ) from None


def _hourly_price(settings: Settings, machine: Machine, *, is_named: bool) -> tuple[float, str]:
    """Return the machine's price in dollars an hour, and its source. Raise if there is not even a list price."""
    try:
        price = catalog_price(settings, machine.gpu.name, machine.gpu_count, 1) if is_named else find_price(settings, 1)
    except NoPriceError:
        usd_per_second = machine.gpu.usd_per_second
        if not usd_per_second:
            raise
        return round(usd_per_second * 3600 * machine.gpu_count, 4), LIST_PRICES
    return price.usd_per_hour, price.source


def _no_price_warning(machine: Machine, error: NoPriceError) -> str:
    hardware = "a MIG slice" if mig_profile(machine.gpu.name) else f"the {machine.gpu.name}"
    return (
        f"The quote has no price, because lorapod has no list price for {hardware}. The worker could not look up a "
        f"price either ({error}). Multiply the quoted time by the hourly price that you pay."
    )
