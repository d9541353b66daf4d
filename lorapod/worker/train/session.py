"""The live resources of one attempt at a job: its store, lease, uploads, progress and scratch folder."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.config.checks import trained_experts
from lorapod.core.results import sanitise_result, with_metadata, without_urls
from lorapod.core.settings import Settings
from lorapod.core.urls import is_link
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.request_digest import PROGRESS_KEY
from lorapod.preflight.dataset import sources_of
from lorapod.preflight.validate import CheckedJob
from lorapod.run_state import scratch
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.url import choose_store
from lorapod.worker.backends.base import Backend
from lorapod.worker.backends.builtin import BuiltinBackend
from lorapod.worker.backends.upstream import UpstreamBackend
from lorapod.worker.context import Context
from lorapod.worker.deadline import Deadline, Pace
from lorapod.worker.readahead import ReadAhead
from lorapod.worker.storage.folder_guard import FolderGuard, store_id
from lorapod.worker.storage.job_log import JobLog
from lorapod.worker.storage.lease import JobLease
from lorapod.worker.storage.restore import Restorer
from lorapod.worker.storage.uploader import Uploader
from lorapod.worker.train.placement import is_in_place
from lorapod.worker.train.progress import JobProgress, ProgressUpdate

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Session:
    """The resources that the stages share. What a stage finds out about the job is its return value."""

    context: Context  # its `stop` is the deadline's, so it is also set when time runs short
    backend: Backend
    outputs: OutputFolder
    scratch_folder: Path  # for files that can be made again
    store_location: StoreLocation | None  # with None, the output folder serves as the store
    in_place: bool  # the output folder is the job's folder in the store, so nothing needs to be copied
    lease: JobLease
    folder_guard: FolderGuard
    restorer: Restorer
    uploader: Uploader
    pace: Pace
    progress: JobProgress
    log: JobLog
    read_ahead: ReadAhead
    cleanup: contextlib.AsyncExitStack  # for what a stage opens that must last until the attempt ends

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @property
    def deadline(self) -> Deadline:
        return self.context.deadline

    @property
    def result_folder(self) -> Path:
        """The folder of the paths that the caller gets: the store's if that is a folder, and else this worker's."""
        location = self.store_location
        if location and location.kind == "folder":
            return Path(location.root, self.outputs.name)
        return self.outputs.folder

    def with_location(self, entry: Mapping[str, Any], links: Mapping[str, str]) -> dict[str, Any]:
        """Add its path and its link to the description of a stored file, and leave out what is not known."""
        located = {**entry, "path": str(self.result_folder / entry["file"]), "url": links.get(entry["file"])}
        return {key: value for key, value in located.items() if value is not None}


@contextlib.asynccontextmanager
async def open_session(job: CheckedJob, context: Context) -> AsyncIterator[Session]:
    """Set up an attempt's resources, and release them afterwards. Neither the store nor the outputs are touched yet."""
    settings = context.settings
    deadline = context.deadline
    max_seconds = job.params.max_seconds or settings.max_seconds
    if max_seconds:
        deadline.limit(max_seconds, "deadline")
    session_context = dataclasses.replace(context, stop=deadline.stop)
    backend = _choose_backend(session_context)
    outputs = OutputFolder.of(job.name, job.process)
    store_location = choose_store(settings, job.name, job.params.store, context.s3_config)
    lease = _create_lease(context, backend, outputs, store_location)
    in_place = is_in_place(outputs, lease.store.location)
    progress = _create_progress(job, context, lease)
    job_log = JobLog(context.redactor)
    folder_guard = FolderGuard(
        lease,
        outputs,
        progress.warn,
        in_place=in_place,
        caller_chose_folder=job.caller_chose_folder,
        deployed=context.deployed,
    )
    restorer = Restorer(lease, outputs, progress.warn, in_place=in_place, caller_chose_folder=job.caller_chose_folder)
    uploader = Uploader(
        outputs,
        trained_experts(job.model, job.process),
        lease,
        job_log,
        deadline,
        process=job.process,
        caller_chose_folder=job.caller_chose_folder,
        interval_seconds=0 if lease.store.location.kind == "folder" else settings.upload_seconds,
        in_place=in_place,
    )
    pace = Pace(uploader.upload_seconds, with_validation=bool(job.process.validation))
    read_ahead = ReadAhead()

    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.enter_context(job_log.capturing())
        log.info("Starting %s", job.name)
        dataset_folders = [Path(source) for source, _ in sources_of(job.block) if not is_link(source)]
        scratch_folder = cleanup.enter_context(
            scratch.job_folder(settings, job.name, dataset_folders, store_id=store_id(lease.store.location))
        )
        cleanup.callback(folder_guard.release)
        cleanup.push_async_callback(lease.store.close)
        cleanup.push_async_callback(lease.close)
        watching = asyncio.create_task(deadline.watch(context.stop, lambda: lease.is_superseded, pace.seconds_to_stop))
        cleanup.callback(watching.cancel)
        cleanup.callback(read_ahead.stop)
        yield Session(
            context=session_context,
            backend=backend,
            outputs=outputs,
            scratch_folder=scratch_folder,
            store_location=store_location,
            in_place=in_place,
            lease=lease,
            folder_guard=folder_guard,
            restorer=restorer,
            uploader=uploader,
            pace=pace,
            progress=progress,
            log=job_log,
            read_ahead=read_ahead,
            cleanup=cleanup,
        )


def _choose_backend(context: Context) -> Backend:
    if context.settings.uses_builtin_trainer:
        return BuiltinBackend(context)
    return UpstreamBackend(context)


def _create_lease(
    context: Context, backend: Backend, outputs: OutputFolder, store_location: StoreLocation | None
) -> JobLease:
    has_store = store_location is not None
    location = store_location or StoreLocation(kind="folder", root=str(outputs.folder.parent))
    # Until it has been written to, a store that does not answer is more likely wrong than down.
    retry_seconds = context.settings.retry_seconds / 4
    store = StoreClient(location, outputs.name, retry_seconds, context.redactor, own_disk=not has_store)
    guarded = has_store or backend.guards_output_folder or context.deployed
    return JobLease(store, outputs, context.deadline, job_id=context.job_id, guarded=guarded)


def _create_progress(job: CheckedJob, context: Context, lease: JobLease) -> JobProgress:
    """Send progress to the caller, and keep it in the attempt's record for clients that read the store."""
    lease.attempt.progress.update(with_metadata({PROGRESS_KEY: context.request_digest}, context.metadata))

    def on_progress(update: ProgressUpdate) -> None:
        context.on_progress(update)
        lease.attempt.progress.update(sanitise_result(without_urls(update), context.redactor))

    return JobProgress(
        job.name,
        on_progress,
        context.deadline.started,
        steps_total=job.process.train.steps,
        other_attempts_usd=lease.other_attempts_usd,
    )
