"""Freeing the worker's disk of outputs that the store holds. A warm worker would otherwise fill it."""

import contextlib
import shutil
from pathlib import Path

from lorapod.formats import records
from lorapod.formats.job_keys import job_keys
from lorapod.formats.output_folder import OutputFolder, checkpoints_among
from lorapod.preflight.validate import CheckedJob
from lorapod.report.model_card import CARD
from lorapod.report.page import REPORT
from lorapod.run_state import scratch
from lorapod.worker.train.session import Session


def delete_stored_saves(session: Session, job: CheckedJob, *, keep: list[str]) -> None:
    """Delete the checkpoints, and all LoRAs except those to `keep`, if the store has the newest checkpoint."""
    outputs = session.outputs
    if not (_is_disposable(session, job) and _owns_saves(session)):
        return
    newest_step = max(outputs.checkpoints(), default=None)
    if newest_step not in checkpoints_among(session.lease.keys):
        return
    shutil.rmtree(outputs.folder / records.RESUME_FOLDER, ignore_errors=True)
    for key in set(_lora_keys(outputs)) - set(keep):
        with contextlib.suppress(OSError):
            (outputs.folder / key).unlink()


def release_outputs(session: Session, job: CheckedJob, stored_step: int, replayed_keys: list[str]) -> None:
    """Let a serverless worker delete the job's files, unless the store lacks the newest of them.

    Without a claim, the saves on the disk may be another job's, and only `replayed_keys` are known to be stored.
    """
    outputs = session.outputs
    if not (session.context.deployed and _is_disposable(session, job)):
        return
    has_newest_lora = outputs.newest_step() <= stored_step
    has_newest_checkpoint = max(outputs.checkpoints(), default=0) <= session.lease.checkpoint_step
    is_all_stored = _owns_saves(session) and (session.lease.is_deleted or (has_newest_lora and has_newest_checkpoint))

    keys = list(replayed_keys)
    if is_all_stored:
        keys += job_keys(job.name, [outputs.key(path) for path in outputs.folder.rglob("*") if path.is_file()])
    if session.folder_guard.is_taken:  # These show the dataset, and are made again from it.
        keys += [REPORT, *(outputs.key(path) for path in outputs.captions.rglob("*"))]
    if is_all_stored or replayed_keys:
        keys += [outputs.job_file.name, outputs.metrics.name, REPORT, CARD, records.RESULT_KEY, records.LOG_KEY]
        keys.append(records.OWNER_FILE)
    folders = ["", "samples", records.RESUME_FOLDER, "captions"]  # each is deleted only if it is empty by then
    folders += {str(parent) for key in keys for parent in Path(key).parents}
    paths = [outputs.folder / key for key in folders + keys]
    if outputs.folder.parent != session.settings.workspace / "output":  # a folder for this job's store alone
        paths.append(outputs.folder.parent)
    scratch.release(session.scratch_folder, (path for path in paths if path.exists()))


def _owns_saves(session: Session) -> bool:
    return session.lease.has_claimed and session.folder_guard.is_taken


def _is_disposable(session: Session, job: CheckedJob) -> bool:
    """Tell whether the output folder is only a working copy: neither the store itself nor the caller's choice."""
    return not (session.in_place or job.caller_chose_folder)


def _lora_keys(outputs: OutputFolder) -> list[str]:
    return [key for keys in outputs.saves_among(outputs.keys()).values() for key in keys]
