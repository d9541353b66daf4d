"""The stage that fetches the distilled model for a job's previews. No failure in it ends the job."""

import asyncio
from dataclasses import replace

from lorapod.config.distilled import previewed_distilled, with_previews_on
from lorapod.core.errors import JobError
from lorapod.weights.cache_dirs import in_use
from lorapod.weights.distilled import check_distilled, fallback_warning
from lorapod.weights.download_task import DistilledTask, provide_weights
from lorapod.worker.train.dataset import JobDataset
from lorapod.worker.train.prepare import JobWeights
from lorapod.worker.train.session import Session


async def add_distilled(session: Session, dataset: JobDataset, weights: JobWeights) -> tuple[JobDataset, JobWeights]:
    """Add the distilled transformer to the weights. If it cannot be had, the job previews on the model it trains."""
    job = dataset.job
    if not previewed_distilled(job.model, job.process):
        return dataset, weights
    if not session.backend.is_builtin:
        return _with_previews_on_base(dataset), weights
    session.progress.start_phase("weights")
    task = DistilledTask(model=job.model.key, base=job.process.model)
    try:
        found = await provide_weights(session.settings, task, session.context.stop)
        paths = {**weights.paths, **found}
        await asyncio.to_thread(check_distilled, job.model, paths)
    except JobError as error:
        session.progress.warn(fallback_warning(error))
        return _with_previews_on_base(dataset), weights
    session.cleanup.enter_context(in_use(session.settings, found.values()))
    return dataset, replace(weights, paths=paths)


def _with_previews_on_base(dataset: JobDataset) -> JobDataset:
    job = dataset.job
    block = job.block | {"sample": job.block["sample"] | {"distilled": False}}
    return replace(dataset, job=replace(job, block=block, process=with_previews_on(job.process, distilled=False)))
