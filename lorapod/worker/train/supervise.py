"""Running the trainer, with its saves going to the store as they come."""

import asyncio
import contextlib

from lorapod.core.cancellation import StoppedError, until
from lorapod.core.errors import JobError, Reason
from lorapod.formats import events
from lorapod.formats.output_folder import checkpoints_among
from lorapod.hardware.machine import usable_cores
from lorapod.planning import precompile
from lorapod.process.supervisor import Child
from lorapod.worker.backends.launch import Launch
from lorapod.worker.backends.upstream_events import UpstreamFiles
from lorapod.worker.deadline import Pace
from lorapod.worker.train import failures, pending_uploads
from lorapod.worker.train.cache_upload import CacheUpload
from lorapod.worker.train.session import Attempt

_BUSY_CORES = 3  # with no more than these, the next trainer's imports would slow this one


async def run_training(attempt: Attempt, launch: Launch) -> None:
    """Returns once the last save is in the store, or time has run out."""
    record, mirror = attempt.record, attempt.mirror
    pace = Pace(mirror.upload_seconds, with_pick=bool(attempt.job.process.validation))

    context = attempt.context
    sharing = CacheUpload(context.settings, launch.fit) if launch.fit else None

    def on_event(event: events.Event) -> None:
        for listener in (record, pace, mirror):
            listener.add(event)
        if sharing:
            sharing.add(event)
        if event == events.Phase(name="loading"):
            attempt.read_ahead.stop()
        elif isinstance(event, events.Ready) and usable_cores() > _BUSY_CORES:  # the next job may be waiting
            context.standby.rest(context.settings)

    pending_uploads.release_all(attempt.outputs)  # of a worker that died
    attempt.stack.callback(pending_uploads.release_all, attempt.outputs)
    attempt.deadline.needed = pace.needed
    uploads = asyncio.create_task(mirror.run())
    try:
        await _train(attempt, launch, on_event)
    except JobError as error:
        with contextlib.suppress(JobError):
            await _finish_uploads(attempt, uploads)
        if save := attempt.ledger.own.save:
            where = attempt.ledger.store.location
            raise error.followed_by(f"The save of step {save.step} is in {where}.") from None
        raise
    else:
        shared = asyncio.create_task(sharing.finish(record) if sharing else asyncio.sleep(0))
        attempt.stack.callback(shared.cancel)
        await _finish_uploads(attempt, uploads)
        with contextlib.suppress(StoppedError):
            await until(attempt.deadline.stop.is_set, shared)
    finally:
        uploads.cancel()
        if sharing:
            sharing.close()


async def _train(attempt: Attempt, launch: Launch, on_event: events.Emit) -> None:
    """A crash with no known cause may not come again, so the trainer goes on from its checkpoint."""
    while failure := await _run_once(attempt, launch, on_event):
        with contextlib.suppress(JobError, StoppedError):  # a worker that has taken over may be the cause
            await until(attempt.deadline.stop.is_set, attempt.ledger.require_claim())
        if attempt.ledger.superseded:
            raise failure
        failures.note_failure(attempt, failure)
        if failure.code != "trainer" or not attempt.outputs.checkpoints():
            raise failure
        failures.check_retry_limit(attempt)
        attempt.record.warn(f"The trainer was started again from its last checkpoint. {failure}")


async def _run_once(attempt: Attempt, launch: Launch, on_event: events.Emit) -> JobError | None:
    context, record, deadline = attempt.context, attempt.record, attempt.deadline
    if deadline.stop.is_set():
        return None
    record.failure = None
    record.add(events.Phase(name="starting" if context.settings.own_trainer else "training"))
    peer = None if context.settings.own_trainer else UpstreamFiles(attempt.job, on_event)
    async with context.vram.lend(launch.device, lambda: deadline.left() + 1), contextlib.AsyncExitStack() as stack:
        if peer:
            stack.callback(asyncio.create_task(peer.watch()).cancel)
            child = Child(launch.command, env=launch.env, cwd=launch.cwd)
        else:
            arguments = [str(launch.job_file)]
            if launch.precompile:
                arguments += [precompile.FOLDER_FLAG, str(launch.precompile.folder)]
                stack.callback(launch.precompile.stop)  # before the VRAM is checked for leaks
            child = context.standby.take(context.settings, arguments)
        ending = await child.run(on_event=on_event, stop=deadline.stop, overdue=deadline.is_overdue)
        if peer:
            peer.read_last(exited_cleanly=ending.returncode == 0)
    if record.saved and record.saved.final:
        if ending.returncode != 0 and not ending.stopped:  # say, killed during the last previews
            record.warn(f"The LoRA is complete, but the trainer did not end cleanly. {ending.error('It')}")
        return None
    if record.failure:
        return record.failure.as_error()
    return None if ending.stopped else ending.error("The trainer")


async def _finish_uploads(attempt: Attempt, uploads: asyncio.Task[None]) -> None:
    ledger, record, store = attempt.ledger, attempt.record, attempt.ledger.store
    record.add(events.Phase(name="uploading"))
    attempt.mirror.finish()
    try:
        await until(attempt.deadline.is_overdue, uploads)
        return
    except StoppedError:
        trouble = store.failure and store.error(store.failure)
    except JobError as error:
        if error.code == "conflict":
            raise
        if error.code not in ("store", "disk_full"):
            # A bad file must not pass for a result, nor keep the corrected job from its name.
            failures.note_failure(attempt, error)
            aside = attempt.outputs.set_aside()
            raise JobError(
                error.code, f"{error} This run's files are now in {aside}." if aside else str(error)
            ) from None
        trouble = error
    if not (saved := record.saved):
        return
    why = str(trouble or "There was no time left.")
    kept = f"Sent again, the job goes on from step {max(checkpoints_among(ledger.keys), default=0)}"
    if ledger.own.save and ledger.own.save.step == saved.step:
        if attempt.outputs.checkpoints() and saved.step not in checkpoints_among(ledger.keys):
            record.warn(f"The LoRA of step {saved.step} is in the store, but its checkpoint is not. {why} {kept}.")
        else:
            record.warn(f"The last previews are not in the store. {why}")
        return
    files = " and ".join(map(str, attempt.outputs.saves().get(None if saved.final else saved.step, [])))
    message = (
        f"The LoRA of step {saved.step} did not reach the store, and is on this worker at {files}. {why} {kept}, or "
        f"on this worker from step {saved.step}."
    )
    if trouble:
        raise JobError(trouble.code, message, Reason.LORA_NOT_STORED)
    record.warn(message)
