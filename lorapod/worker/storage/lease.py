"""The lease on a job's name. It lets one worker at a time write to the job's folder, and records each attempt's cost.

An attempt claims the name once it has shown that it is the same job. The latest claim wins, since RunPod sends a
job again only when it has given up on the last worker. The earlier attempt notices, and stops.

The lease is also a fence. Each try of an upload follows a check of the claim, and is cut short unless further checks
succeed. So an attempt's uploads end within its `fence_seconds` of a later claim, whether or not it can reach the store.
The new owner trains meanwhile, and only its final LoRA and its result wait for that time to pass.
"""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import Sequence
from typing import Any

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.errors import JobError
from lorapod.formats import records
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.output_folder import OutputFolder, checkpoints_among
from lorapod.formats.records import RESUME_FOLDER, SavedLora, StoredAttempt, StoredCaptions, StoredResult, StoredSave
from lorapod.run_state import fingerprint
from lorapod.stores.base import Files
from lorapod.stores.client import Send, StoreClient
from lorapod.worker.deadline import Deadline
from lorapod.worker.storage.attempt_watch import LANDING_SHARE, AttemptWatch

HEARTBEAT_SECONDS = 50.0
POLL_SECONDS = {"folder": 1.0, "s3": 10.0, "hf": 10.0}  # between checks for a later claim, by the kind of store
FENCE_SECONDS = {"folder": 4.0, "s3": 20.0, "hf": 20.0}  # at first; an attempt whose checks are slow raises its own


class JobLease:
    """One attempt's view of the job's folder in the store, and its right to write there."""

    def __init__(
        self, store: StoreClient, outputs: OutputFolder, deadline: Deadline, *, job_id: str, guarded: bool
    ) -> None:
        """Unless the name is `guarded`, any job may take it, whatever is stored under it."""
        self.store = store
        self.guarded = guarded
        fence_seconds = FENCE_SECONDS[store.location.kind]
        self.attempt = StoredAttempt(
            id=uuid.uuid4().hex[:16], beat_seconds=HEARTBEAT_SECONDS, fence_seconds=fence_seconds, job_id=job_id
        )
        self.has_begun = False  # whether this attempt may have a record in the store
        self.is_deleted = False  # whether the job has been deleted since this attempt began

        # What the store held when it was last read.
        self.keys: set[str] = set()  # at the top of the job's folder, and in resume/
        self.latest_result: StoredResult | None = None
        self.finished_result: StoredResult | None = None
        self.captions: dict[str, str] = {}
        self._stored_log = b""
        self._listed_loras: list[SavedLora] = []  # by this attempt's record
        self._watch = AttemptWatch(fence_seconds)

        # The fence. All times are on the monotonic clock.
        self._stored_fence_seconds = 0.0  # as the other attempts can read it
        self._check_expires = -math.inf
        self._heartbeat_expires = -math.inf  # after this, another attempt may count this one as lost

        self._outputs = outputs
        self._deadline = deadline
        self._write_lock = asyncio.Lock()
        self._read_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def all_other_attempts(self) -> list[StoredAttempt]:
        """List the other attempts at this name, whichever job they were at, with the latest claim last."""
        return self._watch.attempts

    @property
    def other_attempts(self) -> list[StoredAttempt]:
        """List the other attempts that are not known to be another job's, with the latest claim last."""
        return [other for other in self.all_other_attempts if not self.differs_from(other.fingerprint)]

    @property
    def follows_another_job(self) -> bool:
        """Tell whether the last to use this name was a different job, which may have left files in the store."""
        claim = self._latest_earlier_claim()
        if claim:
            return self.differs_from(claim.fingerprint)
        return self.latest_result is not None and self.differs_from(self.latest_result.fingerprint)

    @property
    def earlier_log(self) -> bytes:
        """Return the log of this job's earlier attempts."""
        return b"" if self.follows_another_job else self._stored_log

    @property
    def has_claimed(self) -> bool:
        return bool(self.attempt.claim)

    @property
    def is_superseded(self) -> bool:
        """Tell whether another attempt has claimed the name since this one did."""
        if self.is_deleted:
            return True
        return self.has_claimed and any(other.rank > self.attempt.rank for other in self.all_other_attempts)

    @property
    def owner(self) -> Fingerprint | None:
        """Return the fingerprint of the job that owns the name. A job that ended with no save has given it up."""
        claim = self._latest_earlier_claim()
        has_saves = self._has_saves()
        if claim and (has_saves or not self._watch.is_over(claim)):
            return claim.fingerprint
        result = self.finished_result or self.latest_result
        if result and has_saves and "weights" in result.fingerprint:
            return result.fingerprint
        return None

    @property
    def newest_save(self) -> StoredSave | None:
        """Return this job's latest save whose LoRAs are all still in the store, whichever attempt made it.

        It is proved to be this job's only once the job's fingerprint is complete.
        """
        for attempt in (self.attempt, *reversed(self.other_attempts)):
            save = attempt.save
            if save and all(lora.file in self.keys for lora in save.loras + save.picks):
                return save
        return None

    @property
    def checkpoint_step(self) -> int:
        """Return the step of the newest checkpoint in the store, or 0."""
        return max(checkpoints_among(self.keys), default=0)

    def differs_from(self, other: Fingerprint) -> bool:
        """Tell whether a fingerprint is another job's, as far as this job's is known."""
        return bool(fingerprint.differences(other, self.attempt.fingerprint))

    def other_attempts_seconds(self) -> float:
        return sum(other.charged_seconds for other in self.other_attempts)

    def other_attempts_usd(self) -> float:
        """Add up what the other attempts have cost. One that knew no price is charged at this attempt's."""
        own_rate = self.attempt.usd_per_hour or 0
        costs = []
        for other in self.other_attempts:
            rate = own_rate if other.usd_per_hour is None else other.usd_per_hour
            costs.append(rate * other.charged_seconds / 3600)
        return sum(costs)

    def enforce_cost_cap(self, max_cost_usd: float | None) -> float:
        """Keep the cost of all attempts together under a cap from here on. Return the seconds that this one may run."""
        self.attempt.max_cost_usd = max_cost_usd
        return self._update_cost_limit()

    async def read(self) -> None:
        """Read the listing of the job's folder, and all of its records."""
        self.keys = set(await self.store.keys(""))
        await self._read_attempts(include_settled=True)
        wanted = {records.RESULT_KEY, records.FINISHED_RESULT_KEY, records.CAPTIONS_KEY, records.LOG_KEY}
        files = await self.store.read(sorted(wanted & self.keys))
        self.latest_result = records.parse_record(StoredResult, records.RESULT_KEY, files)
        replaced_result = records.parse_record(StoredResult, records.FINISHED_RESULT_KEY, files)
        results = (self.latest_result, replaced_result)
        self.finished_result = next((result for result in results if result and result.finished), None)
        stored_captions = records.parse_record(StoredCaptions, records.CAPTIONS_KEY, files) or StoredCaptions()
        self.captions = stored_captions.captions
        self._stored_log = files.get(records.LOG_KEY, b"")

    def require_same_job(self, part: Fingerprint) -> None:
        """Add a part to this job's fingerprint, and raise if the name belongs to a job that differs from it so far."""
        self.attempt.fingerprint = self.attempt.fingerprint | part
        if not self.guarded or self._is_rival_in_doubt():  # `claim` waits until that doubt is settled
            return
        owner = self.owner
        if owner is not None:
            fingerprint.require_same(owner, self.attempt.fingerprint, self.store.job_url)
        elif not checkpoints_among(self.keys):  # a checkpoint holds its own fingerprint, which is compared later
            self._outputs.require_unfinished(self.keys, self.store.job_url)

    async def begin(self) -> list[str]:
        """Write this attempt's record, which tests the store, and keep its cost up to date. Return any warnings."""
        warnings = await self.store.prepare()
        try:
            self.has_begun = True
            await self.write()
        except JobError:
            self.has_begun = False
            raise
        self._tasks = [asyncio.create_task(self._send_heartbeats()), asyncio.create_task(self._poll_attempts())]
        return warnings

    async def claim(self) -> None:
        """Take the name. Raise if it belongs to another job, or another worker takes it at the same moment."""
        await self.read()
        while self._is_rival_in_doubt():
            await asyncio.sleep(POLL_SECONDS[self.store.location.kind])
            await self.read()
        self.require_same_job({})
        self.attempt.claim = 1 + max((other.claim for other in self.all_other_attempts), default=0)
        self.attempt.from_step = self.checkpoint_step
        await self.write()
        claimed_at = time.monotonic()
        # Of two workers that claim at once, at least one sees the other here.
        await self.require_claim()
        self._watch.note_claim(claimed_at)
        self.require_same_job({})

    async def require_claim(self) -> None:
        """Read the other attempts again, and raise if one of them has taken over."""
        await self._read_attempts()
        if self.is_superseded:
            raise self.superseded_error()

    def superseded_error(self) -> JobError:
        if self.is_deleted:
            return JobError("conflict", f"{self.store.job_url} was deleted while the job ran.")
        return JobError(
            "conflict",
            f"Another worker has taken over {self.store.job_url}, because the job was sent again. Follow the "
            "newer request.",
        )

    async def put(self, files: Files, outdated: Sequence[str] = ()) -> None:
        """Upload `files` and delete the `outdated` keys, unless another worker has taken over."""
        if None in self._outputs.saves_among(files):
            await self.outlast_earlier_uploads()
        await self.store.put(files, outdated, fence=self._send_while_allowed)
        async with self._read_lock:
            self.keys = (self.keys | files.keys()) - set(outdated)

    async def outlast_earlier_uploads(self) -> None:
        """Wait until no upload of an earlier attempt can still arrive. Training normally takes longer than that."""
        while time.monotonic() < self._watch.uploads_end():
            await asyncio.sleep(0.1)  # in short steps, since that attempt may end meanwhile

    def write_soon(self) -> None:
        """Have this attempt's record written ahead of the next heartbeat, except on the Hub, which limits calls."""
        if self.store.location.kind != "hf":
            self._changed.set()

    async def write(self) -> None:
        """Write this attempt's record, with the time that it has run so far."""
        async with self._write_lock:
            if self.is_deleted:
                if self.attempt.ended:  # the deletion waits for the record to go
                    await self.store.put({}, [self.attempt.key])
                return
            started = time.monotonic()
            self.attempt.seconds = round(started - self._deadline.started, 3)
            self.attempt.updated = round(time.time(), 3)
            fence_seconds = self.attempt.fence_seconds
            loras = self.attempt.loras
            await self.store.put({self.attempt.key: self.attempt.dump()})
            self._listed_loras = loras
            self._stored_fence_seconds = fence_seconds
            self._heartbeat_expires = started + self.attempt.beat_seconds + (2 - LANDING_SHARE) * fence_seconds
            self._deadline.note_write(time.monotonic() - started)

    async def write_new_loras(self) -> None:
        """Write this attempt's record now, unless the stored one lists all of its LoRAs."""
        async with self._write_lock:  # a write in progress may have them
            is_current = self._listed_loras == self.attempt.loras
        if not is_current:
            await self.write()

    async def end(self, ending: str) -> None:
        """Write this attempt's record for the last time. `ending` is a stop reason or an error's code."""
        await self.close()
        self.attempt.ended = ending
        await self.write()

    async def withdraw(self) -> None:
        """Delete this attempt's record, so that it leaves no trace in the store."""
        await self.close()
        await self.store.put({}, [self.attempt.key])

    async def close(self) -> None:
        """Stop the heartbeats and the polling."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _has_saves(self) -> bool:
        return bool(checkpoints_among(self.keys) or self._outputs.saves_among(self.keys))

    def _latest_earlier_claim(self) -> StoredAttempt | None:
        claims = [other for other in self.all_other_attempts if other.claim]
        if self.has_claimed:
            claims = [other for other in claims if other.rank < self.attempt.rank]
        return claims[-1] if claims else None

    def _is_rival_in_doubt(self) -> bool:
        """Tell whether a different job holds the name with no save, and may be either running or lost."""
        claim = self._latest_earlier_claim()
        if claim is None or self.has_claimed or self._has_saves() or not self.guarded:
            return False
        is_settled = self._watch.is_over(claim) or self._watch.is_running(claim)
        return self.differs_from(claim.fingerprint) and not is_settled

    def _has_lost_name(self) -> bool:
        """Tell whether another attempt has the name. Without a claim, this one may write only while nobody has it."""
        if self.has_claimed or self.is_deleted:
            return self.is_superseded
        return self.owner is not None

    def _must_stop_uploading(self) -> bool:
        return self._has_lost_name() or time.monotonic() >= min(self._check_expires, self._heartbeat_expires)

    async def _send_while_allowed(self, send: Send) -> Any:
        """Make one try of an upload, behind the fence. If the fence cuts it short, check again and start it anew."""
        if time.monotonic() >= self._heartbeat_expires:
            await self.write()
        while True:
            await self._read_attempts()
            if not self._must_stop_uploading():
                with contextlib.suppress(StoppedError):
                    return await run_until_stopped(self._must_stop_uploading, send())
            if self._has_lost_name():
                raise self.superseded_error()
            # The store answers too slowly for this fence. A longer one counts once the other attempts can read it.
            self.attempt.fence_seconds = min(2 * self.attempt.fence_seconds, records.MAX_FENCE_SECONDS)
            await self.write()

    async def _send_heartbeats(self) -> None:
        while True:
            due = self._deadline.started + self.attempt.seconds + self.attempt.beat_seconds
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._changed.wait()
            self._changed.clear()
            with contextlib.suppress(JobError):  # the store's client reports an outage where it first meets it
                await self.write()

    async def _poll_attempts(self) -> None:
        """Watch for a later claim.

        Nothing else would stop an upload in progress, or a trainer that writes straight into the store.
        """
        while True:
            await asyncio.sleep(POLL_SECONDS[self.store.location.kind])
            with contextlib.suppress(JobError):
                await self._read_attempts()

    async def _read_attempts(self, *, include_settled: bool = False) -> None:
        async with self._read_lock:  # without it, an older listing could replace a newer one
            started = time.monotonic()
            check_expires = started + self._stored_fence_seconds
            listing = await self.store.keys(RESUME_FOLDER)
            self.keys = {key for key in self.keys if not key.startswith(f"{RESUME_FOLDER}/")} | set(listing)
            attempt_keys = [
                key for key in listing if key.startswith(records.ATTEMPT_PREFIX) and key != self.attempt.key
            ]
            keys_to_read = [key for key in attempt_keys if include_settled or self._watch.needs_reading(key)]
            attempts = _parse_attempts(await self.store.read(keys_to_read))
            has_newcomer = self._watch.update(attempt_keys, attempts, started=started, ended=time.monotonic())
            self.is_deleted |= self._watch.shows_deletion
            self._check_expires = check_expires
            if has_newcomer and self.has_claimed:  # it may be waiting to learn whether this attempt still runs
                self.write_soon()
            self._update_cost_limit()  # the other attempts may have spent more

    def _update_cost_limit(self) -> float:
        """Limit this attempt to the time that the rest of the cost cap buys, and return that time."""
        cap = self.attempt.max_cost_usd
        rate = self.attempt.usd_per_hour
        if not (cap and rate):
            return math.inf
        seconds = (cap - self.other_attempts_usd()) / rate * 3600
        self._deadline.limit(seconds, "cost_cap")
        return seconds


def _parse_attempts(files: dict[str, bytes]) -> dict[str, StoredAttempt]:
    """Parse attempt records by their keys, and leave out the damaged ones."""
    parsed = {key: records.parse_record(StoredAttempt, key, files) for key in files}
    return {key: attempt for key, attempt in parsed.items() if attempt}
