"""The `inspect` action: `train`'s own checks of a dataset, and no more."""

import asyncio
import uuid
from typing import Any

from lorapod import scratch
from lorapod.context import Context
from lorapod.data.report import dataset_report
from lorapod.errors import JobError
from lorapod.job.captioning import lacking
from lorapod.job.intake import take_in
from lorapod.job.prepare import Checked, Prepared, check_request, job_name, with_datasets
from lorapod.process.waiting import StoppedError
from lorapod.request import Request


async def inspect(request: Request, context: Context) -> dict[str, Any]:
    model, params, settings = request.known_model(), request.params, context.settings
    job = check_request(settings, model, params, job_name(model, params, context.job_id), context.redactor)
    datasets = (await read_dataset(job, context)).datasets
    report = await asyncio.to_thread(dataset_report, model, datasets, items=True, will_caption=job.will_caption)
    if count := len(lacking(datasets, params.caption or "files")):
        report["warnings"].append(f"train will write {count:,} caption(s) with {settings.caption_model}.")
    return {"dataset": report}


async def read_dataset(job: Checked, context: Context) -> Prepared:
    """Fetched and checked, with its previews. What was fetched is gone again on return."""
    with scratch.job_folder(context.settings, f"inspect-{uuid.uuid4().hex}", [], keep=False) as folder:
        try:
            block, datasets = await take_in(job, folder / "dataset", context)
            return await asyncio.to_thread(with_datasets, context.settings, job, block, datasets)
        except StoppedError:
            raise JobError("dataset", "The worker was stopped before it had read the dataset: send it again.") from None
