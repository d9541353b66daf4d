"""The training stage: running the trainer, restarting it after a crash or a stall, and uploading its saves."""

import asyncio
import contextlib

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.errors import JobError, Reason
from lorapod.formats import events
from lorapod.formats.output_folder import checkpoints_among
from lorapod.hardware.machine import usable_cores
from lorapod.stores.base import StoreError
from lorapod.worker.backends.base import Launch
from lorapod.worker.storage import pending_uploads
from lorapod.worker.storage.store_health import StoreHealth
from lorapod.worker.train.cache_upload import CacheUpload
from lorapod.worker.train.preview_links import PreviewLinks
from lorapod.worker.train.retry_limit import RetryLimit
from lorapod.worker.train.session import Session

_BUSY_CORES = 3  # with no more cores than this, the next trainer's imports would slow the running one
_LAST_SAVE_SECONDS = 600  # the most that a job whose store has failed may take to save, and to try one more upload


async def run_training(session: Session, launch: Launch, retry_limit: RetryLimit) -> None:
    """Train, and return once the last save is in the store or time has run out."""
    cache_upload = CacheUpload(session.settings, launch.plan.plan_result) if launch.plan.plan_result else None

    def on_event(event: events.Event) -> None:
        for listener in (session.progress, session.pace, session.uploader, cache_upload):
            if listener:
                listener.add(event)
        if event == events.Phase(name="loading"):
            session.read_ahead.stop()
        elif isinstance(event, events.Ready) and usable_cores() > _BUSY_CORES:
            # The next job may be waiting already, so its trainer starts now.
            session.context.standby.prepare_for_next_job(session.settings)

    pending_uploads.release_all(session.outputs)  # a worker that died may have left some
    session.cleanup.callback(pending_uploads.release_all, session.outputs)
    health = _watch_store(session)
    session.uploader.on_previews = PreviewLinks(session).update
    uploads = asyncio.create_task(session.uploader.run(health, session.progress.report))
    try:
        await _train_with_restarts(session, launch, retry_limit, on_event)
    except JobError as error:
        with contextlib.suppress(JobError):
            await _finish_uploads(session, uploads, retry_limit, health)
        save = session.lease.attempt.save
        if save:
            raise error.followed_by(f"The save of step {save.step} is in {session.lease.store.job_url}.") from None
        raise
    else:
        if cache_upload:
            cache_upload.finish(session.progress)
        await _finish_uploads(session, uploads, retry_limit, health)
        is_complete = session.progress.saved and session.progress.saved.final
        if health.fatal_failure and not is_complete:
            raise _stopped_by_store(session, health.fatal_failure)
        if cache_upload:
            await cache_upload.wait(session.deadline.stop)
    finally:
        uploads.cancel()
        session.lease.store.on_try = None
        if cache_upload:
            cache_upload.close()


def _watch_store(session: Session) -> StoreHealth:
    """Put the store's state into the job's progress, and have the job save and stop if the store fails for good."""
    lease = session.lease
    progress = session.progress

    def is_ending() -> bool:
        return session.deadline.stop.is_set() or bool(progress.saved and progress.saved.final)

    def stop_training() -> None:
        lease.store.retry_seconds = 0  # the store has had its time to recover
        session.deadline.halt("terminated", _LAST_SAVE_SECONDS)

    def stored_step() -> int:
        save = lease.newest_save
        return save.step if save else 0

    limit = session.settings.max_unstored_seconds
    health = StoreHealth(limit, is_ending=is_ending, on_change=progress.report, on_give_up=stop_training)
    lease.store.on_try = health.note_try
    progress.stored_step = stored_step
    progress.unstored_seconds = lambda: health.unstored_seconds
    return health


def _stopped_by_store(session: Session, failure: StoreError) -> JobError:
    """Return the error of a job that its store stopped, and that has no LoRA on this disk alone."""
    lease = session.lease
    return lease.store.error(failure).followed_by(
        "Training was stopped, because its work was not reaching the store. If you send the job again, it resumes from "
        f"step {lease.checkpoint_step} or later."
    )


async def _train_with_restarts(
    session: Session, launch: Launch, retry_limit: RetryLimit, on_event: events.Emit
) -> None:
    """Run the trainer. Restart it from its checkpoint after a stall or an unexplained crash, which may not recur."""
    stop = session.deadline.stop
    while not stop.is_set():
        failure = await _run_trainer(session, launch, on_event)
        if failure is None:
            return
        with contextlib.suppress(JobError, StoppedError):  # a worker that has taken over may have caused the failure
            await run_until_stopped(stop.is_set, session.lease.require_claim())
        if session.lease.is_superseded:
            raise failure
        retry_limit.record(failure)
        if failure.code != "trainer" or not session.outputs.checkpoints():
            raise failure
        retry_limit.check()
        session.progress.warn(f"The trainer failed, and was started again from its last checkpoint. {failure}")


async def _run_trainer(session: Session, launch: Launch, on_event: events.Emit) -> JobError | None:
    """Run the trainer once. Return its failure, or None if it finished or was stopped."""
    progress = session.progress
    reported_failures: list[events.Failed] = []

    def emit(event: events.Event) -> None:
        if isinstance(event, events.Failed):
            reported_failures.append(event)
        on_event(event)

    progress.start_phase(session.backend.first_phase)
    async with session.context.vram.using(launch.device, lambda: session.deadline.seconds_left() + 1):
        process_exit = await session.backend.run(launch, emit)

    if progress.saved and progress.saved.final:
        if process_exit.returncode != 0 and not process_exit.stopped:  # for example, killed during the last previews
            progress.warn(f"The LoRA is complete, but the trainer did not end cleanly. {process_exit.error('It')}")
        return None
    if reported_failures:
        return reported_failures[-1].as_error()
    if process_exit.stopped:
        return None
    return process_exit.error("The trainer")


async def _finish_uploads(
    session: Session, uploads: asyncio.Task[None], retry_limit: RetryLimit, health: StoreHealth
) -> None:
    """Wait for the last uploads while there is time, and report whatever did not reach the store."""
    store = session.lease.store
    session.progress.start_phase("uploading")
    session.uploader.finish()
    try:
        await run_until_stopped(session.deadline.is_overdue, uploads)
        return
    except StoppedError:
        failure = store.failure or health.fatal_failure
        store_error = store.error(failure) if failure else None
    except JobError as error:
        if error.code == "conflict":
            raise
        if error.code not in ("store", "disk_full"):
            retry_limit.record(error)
            raise _reject_bad_lora(session, error) from None
        store_error = error
    if session.progress.saved:
        _report_incomplete_upload(session, session.progress.saved, store_error)


def _reject_bad_lora(session: Session, error: JobError) -> JobError:
    """Set the run's files aside, so that a bad LoRA neither passes for a result nor blocks the corrected job."""
    aside = session.outputs.archive_previous_run()
    if aside:
        return JobError(error.code, f"{error} This run's files are now in {aside}.")
    return JobError(error.code, str(error))


def _report_incomplete_upload(session: Session, saved: events.Saved, store_error: JobError | None) -> None:
    """Warn of what the store lacks. Raise if that is the LoRA itself, and the cause is the store and not the time."""
    lease = session.lease
    cause = str(store_error or "There was no time left.")
    resumes = f"If you send the job again, it resumes from step {lease.checkpoint_step}"

    is_lora_stored = lease.attempt.save is not None and lease.attempt.save.step == saved.step
    if is_lora_stored:
        unsent_steps = session.uploader.unsent_steps()
        if unsent_steps:
            warning = (
                f"The LoRA of step {saved.step} is in the store, but {len(unsent_steps)} earlier ones, from step "
                f"{unsent_steps[0]} on, are only on this worker in {session.outputs.folder}. {cause} {resumes}."
            )
        elif session.outputs.checkpoints() and saved.step not in checkpoints_among(lease.keys):
            warning = f"The LoRA of step {saved.step} is in the store, but its checkpoint is not. {cause} {resumes}."
        else:
            warning = f"The last previews are not in the store. {cause}"
        session.progress.warn(warning)
        return

    paths = session.outputs.saves().get(None if saved.final else saved.step, [])
    files = " and ".join(str(path) for path in paths)
    message = (
        f"The LoRA of step {saved.step} did not reach the store, and is on this worker at {files}. {cause} {resumes}, "
        f"or from step {saved.step} if this worker takes it."
    )
    if store_error:
        raise JobError(store_error.code, message, Reason.LORA_NOT_STORED)
    session.progress.warn(message)
