"""What the stages of one attempt at a job share."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from lorapod.config.checks import trained_experts
from lorapod.core.errors import JobError
from lorapod.core.results import publishable
from lorapod.core.urls import is_link
from lorapod.formats.output_folder import OutputFolder
from lorapod.preflight.dataset import sources_of
from lorapod.preflight.validate import CheckedJob
from lorapod.run_state import scratch
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.url import choose_store
from lorapod.worker.context import Context
from lorapod.worker.deadline import Deadline
from lorapod.worker.readahead import ReadAhead
from lorapod.worker.train.job_log import JobLog
from lorapod.worker.train.lease import JobLease
from lorapod.worker.train.progress import JobProgress
from lorapod.worker.train.uploader import Uploader

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Attempt:
    job: CheckedJob  # a Prepared one, once the dataset has been read
    context: Context  # whose `stop` is the deadline's
    outputs: OutputFolder
    folder: Path  # for files that can be made again
    store: StoreLocation | None  # with none, the ledger lies in the output folder
    in_place: bool  # the output folder is where the ledger lies, so nothing is copied
    record: JobProgress
    deadline: Deadline
    ledger: JobLease
    mirror: Uploader
    log: JobLog
    stack: contextlib.AsyncExitStack  # closed when the attempt ends
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    read_ahead: ReadAhead = dataclasses.field(default_factory=ReadAhead)
    setup: str = ""


@contextlib.asynccontextmanager
async def attempt_at(job: CheckedJob, context: Context) -> AsyncIterator[Attempt]:
    """Touches neither the store nor the output folder yet."""
    settings, outputs = context.settings, OutputFolder.of(job.name, job.process)
    deadline = context.deadline
    record = JobProgress(job.name, context.on_progress, deadline.started)
    record.steps_total = job.process.train.steps
    if seconds := job.params.max_seconds or settings.max_seconds:
        deadline.limit(seconds, "deadline")
    store = choose_store(settings, job.name, job.params.store, context.s3_config)
    place = store or StoreLocation(kind="folder", root=str(outputs.folder.parent))
    in_place = place.kind == "folder" and Path(place.root, job.name).resolve() == outputs.folder.resolve()
    # Until it has been written to, a store that does not answer is more likely wrong than down.
    remote = StoreClient(place, job.name, settings.retry_seconds / 4, context.redactor, own_disk=store is None)
    ledger = JobLease(remote, outputs, deadline.started, guarded=settings.own_trainer or store is not None)
    deadline.write_seconds = lambda: ledger.write_seconds
    ledger.own.job_id, record.usd_before = context.job_id, lambda: ledger.spent_before()[1]
    record.listeners.append(lambda progress: ledger.own.progress.update(publishable(progress, context.redactor)))

    async with contextlib.AsyncExitStack() as stack:
        job_log = stack.enter_context(JobLog(context.redactor).listening())
        log.info("Starting %s", job.name)
        if context.deployed and store is None:
            record.warn(_without_store(job))
        folders = [Path(source) for source, _ in sources_of(job.block) if not is_link(source)]
        folder = stack.enter_context(scratch.job_folder(settings, job.name, folders))
        stack.push_async_callback(remote.close)
        stack.push_async_callback(ledger.close)
        stack.callback(asyncio.create_task(deadline.watch(context.stop, lambda: ledger.superseded)).cancel)
        mirror = Uploader(
            outputs,
            trained_experts(job.model, job.process),
            ledger,
            job_log,
            deadline,
            saves_to_keep=job.process.save.max_step_saves_to_keep,
            interval=0 if place.kind == "folder" else settings.upload_seconds,
            in_place=in_place,
        )
        yield Attempt(
            job=job,
            context=dataclasses.replace(context, stop=deadline.stop),
            outputs=outputs,
            folder=folder,
            store=store,
            in_place=in_place,
            record=record,
            deadline=deadline,
            ledger=ledger,
            mirror=mirror,
            log=job_log,
            stack=stack,
        )


def _without_store(job: CheckedJob) -> str:
    """A warning if the caller chose the folder. That /runpod-volume exists proves nothing: it may hold only the
    model cache."""
    if not job.callers_folder:
        raise JobError(
            "invalid_request",
            "This job has no store, so its LoRA would vanish with the worker: pass params.store (s3://bucket/prefix, "
            "hf://owner/repo or a folder on a network volume) or s3Config, or set the endpoint's LORAPOD_STORE.",
        )
    return "This job has no store: its files outlive the worker only if output_path is on a network volume."
