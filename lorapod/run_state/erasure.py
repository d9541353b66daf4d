"""Deleting a job from its store, for the worker and the client alike.

A worker may still be training the job. So the deletion first claims the name, as a later attempt would, and waits until
the workers have stopped. If one never answers, the claim stays, so that it cannot upload when it comes back.

A `generate` request may also be storing pictures under the name. It looks for the job's records after its last upload,
and deletes its pictures if they have gone. The deletion lists the pictures again after the records have gone. So one of
the two always finds them.
"""

import asyncio
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorapod.core.results import Result
from lorapod.core.units import format_count
from lorapod.formats import records
from lorapod.formats.generated_folder import JOB_PREFIX
from lorapod.formats.job_keys import job_keys
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import ATTEMPT_PREFIX, DELETED, RESUME_FOLDER, StoredAttempt
from lorapod.stores.client import StoreClient

STOP_SECONDS = 25.0  # how long a worker may take to stop, after the check at which it has seen the claim
_POLL_SECONDS = {"folder": 0.2, "s3": 1.0, "hf": 3.0}


@dataclass
class Erased:
    """What a deletion has removed so far."""

    files: int = 0
    bytes: int = 0
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "Erased") -> None:
        self.files += other.files
        self.bytes += other.bytes
        self.warnings += other.warnings

    def note_kept(self, keys: Collection[str], folder: object) -> None:
        if keys:
            self.warnings.append(
                f"{format_count(len(keys), 'file')} in {folder}, such as {min(keys)}, may not be this job's. "
                "Such files are kept."
            )

    def result(self, name: str) -> Result:
        warnings = list(dict.fromkeys(self.warnings))
        return {"job_name": name, "deleted_files": self.files, "freed_bytes": self.bytes, "warnings": warnings}


async def erase_job(store: StoreClient, name: str, dead_job_ids: Collection[str] = ()) -> Erased:
    """Stop the job's workers, and delete its files. Those of `dead_job_ids` are known to run no more."""
    erased = Erased()
    attempts = await _read_attempts(store)
    claim = None
    is_quiet = True
    if _maybe_running(attempts, dead_job_ids):
        claim = StoredAttempt(id=uuid.uuid4().hex[:16], claim=1 + max(each.claim for each in attempts), ended=DELETED)
        await store.put({claim.key: claim.dump()})
        is_quiet = await _wait_for_workers(store, attempts, dead_job_ids)
    if store.location.account and store.location.account.is_volume:
        erased.add(await _erase_recorded_saves(store, name, attempts))

    sizes = await store.inventory("")
    keys = job_keys(name, sizes)
    erased.note_kept(sizes.keys() - keys, store.job_url)
    if claim and claim.key in keys:
        keys.remove(claim.key)
    # The records go last. After a failure, they show the next deletion whose folder this is.
    last_keys = [key for key in keys if key.startswith(f"{RESUME_FOLDER}/")]
    erased.add(await erase_keys(store, {key: sizes[key] for key in keys if key not in last_keys}))
    erased.add(await erase_keys(store, {key: sizes[key] for key in last_keys}))
    if keys:
        erased.add(await _erase_late_pictures(store, name))
    if claim and is_quiet:
        await store.erase([claim.key])
    elif claim:
        erased.warnings.append(
            f"A worker of this job did not answer, and was probably lost. {store.job_url}/{claim.key} stays, so that "
            "it cannot upload again. That file holds nothing of the job's. To remove it, delete the job again."
        )
    return erased


async def erase_keys(store: StoreClient, sizes: Mapping[str, int]) -> Erased:
    """Delete these entries of the store's inventory."""
    if not sizes:
        return Erased()
    return Erased(len(sizes), sum(sizes.values()), await store.erase(list(sizes)))


async def _erase_late_pictures(store: StoreClient, name: str) -> Erased:
    sizes = await store.inventory(JOB_PREFIX)
    return await erase_keys(store, {key: sizes[key] for key in job_keys(name, sizes)})


async def _read_attempts(store: StoreClient) -> list[StoredAttempt]:
    files = await store.read(await store.keys(f"{ATTEMPT_PREFIX}*"))
    return [attempt for key in files if (attempt := records.parse_record(StoredAttempt, key, files))]


def _maybe_running(attempts: list[StoredAttempt], dead_job_ids: Collection[str]) -> list[StoredAttempt]:
    """Return the attempts that have not ended. One that a later attempt took over from has been stopped by that."""
    latest_claim = max((attempt.claim for attempt in attempts if attempt.ended != DELETED), default=0)
    return [
        attempt
        for attempt in attempts
        if not attempt.ended and attempt.job_id not in dead_job_ids and attempt.claim in (0, latest_claim)
    ]


async def _wait_for_workers(store: StoreClient, attempts: list[StoredAttempt], dead_job_ids: Collection[str]) -> bool:
    """Wait until no upload can arrive any more. Return whether every worker has said that it has stopped."""
    give_up_at = time.monotonic() + max(attempt.fence_seconds for attempt in attempts) + STOP_SECONDS
    while _maybe_running(await _read_attempts(store), dead_job_ids):
        if time.monotonic() >= give_up_at:
            return False
        await asyncio.sleep(_POLL_SECONDS[store.location.kind])
    return True


async def _erase_recorded_saves(store: StoreClient, name: str, attempts: list[StoredAttempt]) -> Erased:
    """Delete the large files by their names, because a network volume's S3 API can take minutes to list them.

    Checkpoints are not counted, since no record has their size.
    """
    saves = [attempt.save for attempt in attempts if attempt.save]
    listed = [lora for attempt in attempts for lora in attempt.loras]
    sizes = {lora.key: lora.bytes or 0 for lora in listed}
    sizes |= {lora.file: lora.bytes for save in saves for lora in save.loras + save.picks}
    outputs = OutputFolder(Path(), name)
    steps = {lora.step for lora in listed} | {save.step for save in saves}
    await store.put({}, [*sizes, *(outputs.key(outputs.checkpoint(step)) for step in steps)])
    return Erased(len(sizes), sum(sizes.values()))
