"""Uploading a job's saves and previews while it trains.

A checkpoint is sent only after all the LoRAs before it, and their checksums. So whenever a worker is lost, each LoRA is
either in the store and on record, or is trained again by the attempt that resumes.
"""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.formats import events, records
from lorapod.formats.output_folder import OutputFolder, checkpoints_among, parse_preview_key
from lorapod.formats.records import StoredLora, StoredPreview, StoredSave
from lorapod.formats.retention import Retention
from lorapod.models import Expert
from lorapod.stores.base import StoreError
from lorapod.worker.deadline import Deadline
from lorapod.worker.storage.job_log import JobLog
from lorapod.worker.storage.lease import JobLease
from lorapod.worker.storage.lora_list import record_loras
from lorapod.worker.storage.pending_uploads import PendingUpload
from lorapod.worker.storage.restore import PreviewSlot, RestoredPreviews
from lorapod.worker.storage.save_queue import SaveQueue
from lorapod.worker.storage.store_health import StoreHealth

log = logging.getLogger(__name__)
RETRY_PAUSE_SECONDS = 15.0
_SAVES_PER_PUT = 25  # a put is one commit on the Hub, and is sent again as a whole if it fails
_HUB_TEMPORARY_LORA_SECONDS = 3600  # the Hub keeps a LoRA for good, so it gets few of the temporary ones


class Uploader:
    """The uploads of one attempt. They run one at a time, and each takes all the LoRAs that are waiting."""

    def __init__(
        self,
        outputs: OutputFolder,
        experts: list[Expert],
        lease: JobLease,
        job_log: JobLog,
        deadline: Deadline,
        *,
        process: ProcessConfig,
        caller_chose_folder: bool,
        interval_seconds: float,
        in_place: bool,
    ) -> None:
        """Uploads of checkpoints start at least `interval_seconds` apart, unless one is urgent."""
        self._outputs = outputs
        self._lease = lease
        self._job_log = job_log
        self._deadline = deadline
        self._retention = Retention(outputs, process)
        self._interval_seconds = interval_seconds
        self._in_place = in_place
        self._is_working_copy = not (in_place or caller_chose_folder)
        self._is_hub = lease.store.location.kind == "hf"

        self.stored_previews: dict[PreviewSlot, StoredPreview] = {}
        self.on_previews: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)  # awaited when they may be new
        self._stale_previews: list[str] = []  # keys to delete with the next upload
        self._new_previews: dict[PreviewSlot, events.Sample] = {}
        self._previews_are_complete = False  # training has resumed since the newest preview was generated
        self._previews_due = 0.0
        self._scored: events.Scored | None = None  # the newest scores, until the metrics that hold them are stored

        self._queue = SaveQueue(outputs, experts, in_place=in_place)
        self._sent_loras: dict[str, str] = {}  # the checksum of each LoRA that this attempt has stored, by its key
        self._held_back: events.Saved | None = None  # the newest save, if only its checkpoint was queued
        self._loras_due = 0.0
        self._temporary_lora_due = 0.0
        self._checkpoint_due = 0.0
        self._retry_due = 0.0

        self._upload: asyncio.Task[None] | None = None  # the one in progress
        self._upload_started = 0.0
        self._durations: collections.deque[float] = collections.deque(maxlen=2)
        self._seconds_per_save: collections.deque[float] = collections.deque(maxlen=3)  # for its LoRAs alone
        self._changed = asyncio.Event()
        self._has_new_save = False  # since the latest upload started
        self._has_last_save = False
        self._is_finishing = False

    def upload_seconds(self, guess: float) -> float:
        """Estimate how long the next save will take to upload. `guess` is used until an upload has been timed."""
        elapsed = time.monotonic() - self._upload_started if self._upload else 0
        # Its checkpoint follows every LoRA in the queue, and a slow store lets those pile up.
        backlog_seconds = len(self.unsent_steps()) * min(self._seconds_per_save, default=0)
        return max(elapsed, max(self._durations, default=guess) + backlog_seconds)

    def unsent_steps(self) -> list[int]:
        """List the steps whose LoRAs are still waiting."""
        return sorted({pending.saved.step for pending in self._queue.saves if pending.loras})

    def continue_from(self, previews: RestoredPreviews) -> None:
        """Take over the previews that earlier attempts left in the store."""
        self.stored_previews = dict(previews.kept)
        self._stale_previews = list(previews.stale_keys)

    def add(self, event: events.Event) -> None:
        match event:
            case events.Sample():
                slot = parse_preview_key(self._outputs.key(event.path))
                if slot:
                    self._new_previews[slot] = event
            case events.Scored():
                self._scored = event
                self._lease.attempt.scores = [*(self._lease.attempt.scores or []), event.scores]
                self._lease.write_soon()
            case events.Resumed():
                self._retention = replace(self._retention, first_step=event.step)
                if not self._in_place:
                    self._queue.add_leftovers(event.step, self._lease.keys)
            case events.Saved():
                self._lease.attempt.scores = event.scores
                self._add_save(event)
            case events.Step():
                self._previews_are_complete = bool(self._new_previews)
        self._changed.set()

    def finish(self) -> None:
        """Announce that no more saves will come. `run` then sends what is left, and returns or raises."""
        self._is_finishing = True
        if self._held_back:
            self._queue.add(self._held_back, with_loras=True, with_checkpoint=False)
            self._has_new_save = True
        self._changed.set()

    async def run(self, health: StoreHealth, on_stored: Callable[[], None]) -> None:
        """Upload saves and previews as they come, until `finish` has been called and nothing is left."""
        await self.on_previews()
        while self._queue.saves or not self._is_finishing:
            self._changed.clear()
            seconds = self._next_upload_time() - time.monotonic()
            if seconds <= 0:
                await self._try_upload(health, on_stored)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds if math.isfinite(seconds) else None):
                    await self._changed.wait()
        if self._new_previews or self._stale_previews or self._scored:
            await self._put_with_previews({}, [])
        if self._queue.newest_error:  # a damaged save matters only if it is the last
            raise self._queue.newest_error

    def _add_save(self, saved: events.Saved) -> None:
        is_stopping = self._deadline.stop.is_set()
        self._has_new_save = True
        self._has_last_save = saved.final or is_stopping
        # With validation, the final save is announced again once it is scored. The upload of its checkpoint goes on.
        is_repeated = saved.final and saved.seconds is None and self._queue.has_final_checkpoint(saved.step)
        # A resumed trainer announces the save that it starts from, whose checkpoint the store may have already.
        is_new = saved.seconds is not None or saved.step not in checkpoints_among(self._lease.keys)
        with_checkpoint = is_new and not is_repeated and self._outputs.checkpoint(saved.step).exists()

        now = time.monotonic()
        is_optional = self._is_hub and not self._has_last_save and self._retention.is_temporary(saved.step)
        with_loras = not is_optional or now >= self._temporary_lora_due
        self._held_back = None if with_loras else saved
        if with_loras:
            self._temporary_lora_due = now + _HUB_TEMPORARY_LORA_SECONDS
        self._queue.add(saved, with_loras=with_loras, with_checkpoint=with_checkpoint)
        if with_loras:
            waiting_keys = {key for pending in self._queue.saves for key in pending.loras}
            self._queue.drop_loras(self._retention.outdated_keys(waiting_keys, saved))

        # The last save interrupts the upload in progress, unless only that upload can still arrive in time.
        has_time = self._deadline.seconds_left() > max(self._durations, default=math.inf)
        is_given_up = is_stopping and (has_time or self._lease.store.failure is not None)
        if self._upload and (saved.final or is_given_up) and not is_repeated:
            self._upload.cancel()

    def _is_urgent(self) -> bool:
        return self._is_finishing or self._has_last_save

    def _next_upload_time(self) -> float:
        """Return when the next upload may start, on the monotonic clock. It is infinite if nothing waits."""
        if self._queue.saves and (self._is_finishing or (self._has_last_save and self._has_new_save)):
            return 0
        times = [math.inf]
        if self._queue.has_loras:
            times.append(self._loras_due)
        if self._queue.has_checkpoint:
            times.append(self._checkpoint_due)
        if self._previews_are_complete and not (self._is_urgent() or self._deadline.stop.is_set()):
            times.append(self._previews_due)
        return max(min(times), self._retry_due)

    async def _try_upload(self, health: StoreHealth, on_stored: Callable[[], None]) -> None:
        """Run one upload as a task of its own, which the last save can cancel. What does not arrive stays queued."""
        self._has_new_save = False
        self._queue.in_flight = list(self._queue.saves)
        self._upload_started = time.monotonic()
        self._upload = asyncio.create_task(self._send(self._queue.in_flight, on_stored))
        try:
            await self._upload
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():  # otherwise the last save has cancelled just this upload
                raise
        except (JobError, OSError) as error:
            if self._is_finishing and not self._has_new_save:
                raise
            self._retry_due = time.monotonic() + RETRY_PAUSE_SECONDS
            health.note_upload(self._lease.store.failure or StoreError(str(error)))
        else:
            health.note_upload(None)
        finally:
            self._upload = None
            self._queue.in_flight = []
            self._queue.tidy()

    async def _send(self, saves: list[PendingUpload], on_stored: Callable[[], None]) -> None:
        """Upload the LoRAs of these saves, newest first, then the previews, and then the checkpoint if it is due."""
        started = self._upload_started
        is_checkpoint_due = self._is_urgent() or started >= self._checkpoint_due
        saves_with_loras = sum(bool(pending.loras) for pending in saves)
        lora_seconds = 0.0
        while waiting := [pending for pending in saves if pending.loras]:
            # The last save goes alone, so that it arrives even if time runs out before the others do.
            is_alone = self._is_urgent() and waiting[-1] is saves[-1]
            batch = waiting[-1:] if is_alone else waiting[-_SAVES_PER_PUT:]
            batch_started = time.monotonic()
            await self._send_loras(batch, saves)
            self._seconds_per_save.append((time.monotonic() - batch_started) / len(batch))
            lora_seconds += time.monotonic() - batch_started
            for pending in batch:
                if not pending.checkpoint:  # its links would keep the LoRAs on the disk until the whole upload ends
                    pending.release()
            on_stored()
        # `upload_seconds` adds the time for the queue, so a duration counts the LoRAs of one save only.
        backlog_seconds = lora_seconds - lora_seconds / max(saves_with_loras, 1)
        if saves_with_loras and self._is_hub:
            self._loras_due = started + self._interval_seconds

        if self._previews_are_complete and not self._is_urgent() and started >= self._previews_due:
            if self._new_previews:
                await self._put_with_previews({}, [])
            self._previews_are_complete = False
            self._previews_due = started + (self._interval_seconds if self._is_hub else self._interval_seconds / 5)
        if not self._is_urgent():
            await self.on_previews()

        newest = next((pending for pending in reversed(saves) if pending.checkpoint), None)
        if newest and is_checkpoint_due:
            await self._lease.write_new_loras()
            await self._lease.put(newest.checkpoint, self._outdated_checkpoints(newest))
            newest.drop_checkpoint()
            self._checkpoint_due = started + self._interval_seconds
            self._durations.append(time.monotonic() - started - backlog_seconds)
        elif saves_with_loras and not self._outputs.checkpoints():  # only a full upload tells how long the next takes
            self._durations.append(time.monotonic() - started - backlog_seconds)

    async def _send_loras(self, batch: list[PendingUpload], saves: list[PendingUpload]) -> None:
        """Upload the LoRAs of some of the `saves` in one put, and record the newest of them."""
        lease = self._lease
        paths: dict[str, Path] = {}
        loras: dict[str, StoredLora] = {}
        newest: PendingUpload | None = None
        for pending in batch:  # of two saves that have the same file, the later one wins
            await self._queue.verify(pending)
            if pending.record:
                newest = pending
                paths |= pending.loras
                loras |= {lora.file: lora for lora in pending.record.loras + pending.record.picks}
        if newest is None or newest.record is None:
            return

        if newest.record.final and newest.record != lease.attempt.save:
            # If this worker is lost right after the upload, a client can still prove that the LoRA is this job's.
            lease.attempt.announced_save = newest.record
            await lease.write()

        unsent = {key: path for key, path in paths.items() if not self._has_sent(loras[key])}
        latest = self._queue.latest_with(newest)
        outdated = self._retention.outdated_keys(lease.keys | paths.keys(), latest.saved)
        old_checkpoints = checkpoints_among(outdated).values()
        old_loras = [key for key in outdated if key not in old_checkpoints]
        if any(pending.loras for pending in saves if pending not in batch):
            await lease.put(unsent, old_loras)  # the previews wait, as the report must show no step without its LoRA
        elif unsent or newest.record != lease.attempt.save:
            await self._put_with_previews(unsent, old_loras)

        self._sent_loras |= {key: loras[key].sha256 for key in paths}
        for pending in saves:
            pending.drop_loras(paths)
        if latest is newest and not newest.is_leftover:
            self._queue.recorded = newest
            lease.attempt.save = newest.record
        record_loras(lease, [loras[key] for key in paths], self._retention)
        lease.write_soon()
        if not self._in_place:
            log.info("Stored step %d in %s", newest.saved.step, lease.store.job_url)
        if self._is_working_copy and lease.attempt.save:
            self._delete_local_copies(lease.attempt.save)

    def _has_sent(self, lora: StoredLora) -> bool:
        return lora.file in self._lease.keys and self._sent_loras.get(lora.file) == lora.sha256

    def _outdated_checkpoints(self, pending: PendingUpload) -> list[str]:
        """Return the keys of the checkpoints that this save's checkpoint replaces in the store."""
        lease = self._lease
        saved = pending.saved
        outdated = self._retention.outdated_keys(lease.keys | pending.checkpoint.keys(), saved)
        checkpoints = list(checkpoints_among(outdated).values())
        # On the Hub, a spare checkpoint would use gigabytes of quota permanently.
        if saved.final and lease.store.location.kind == "hf":
            checkpoints = [key for step, key in checkpoints_among(lease.keys).items() if step < saved.step]
        return checkpoints

    def _delete_local_copies(self, newest: StoredSave) -> None:
        """Free the worker's disk of the LoRAs that the store has, except those that the result may name."""
        best_keys = {lora.file for lora in newest.picks}
        for step, keys in self._outputs.saves_among(self._lease.keys & self._sent_loras.keys()).items():
            if step is not None and step < newest.step:
                for key in set(keys) - best_keys:
                    (self._outputs.folder / key).unlink(missing_ok=True)

    async def _put_with_previews(self, loras: dict[str, Path], outdated: list[str]) -> None:
        """Upload LoRAs together with the new previews, the log, the job file and the metrics."""
        outputs = self._outputs
        samples = dict(self._new_previews)
        stale = list(self._stale_previews)
        scored = self._scored
        previews = await asyncio.to_thread(self._describe_previews, samples)

        files: dict[str, Path | bytes] = {records.LOG_KEY: self._job_log.appended_to(self._lease.earlier_log), **loras}
        files |= {preview.file: outputs.folder / preview.file for preview in previews.values()}
        if outputs.job_file.exists():
            files[outputs.job_file.name] = outputs.job_file
        if not self._in_place and outputs.metrics.exists():  # as bytes, since the next save replaces the file
            files[outputs.metrics.name] = await asyncio.to_thread(outputs.metrics.read_bytes)
        await self._lease.put(files, [*outdated, *stale, *self._keys_replaced_by(previews)])

        # Whatever was added during the upload stays queued.
        self.stored_previews |= previews
        if self._scored is scored:
            self._scored = None
        self._stale_previews = self._stale_previews[len(stale) :]
        self._new_previews = {
            slot: sample for slot, sample in self._new_previews.items() if samples.get(slot) is not sample
        }

    def _keys_replaced_by(self, previews: dict[PreviewSlot, StoredPreview]) -> list[str]:
        keys = []
        for slot, preview in previews.items():
            stored = self.stored_previews.get(slot)
            if stored and stored.file != preview.file:
                keys.append(stored.file)
        return keys

    def _describe_previews(self, samples: dict[PreviewSlot, events.Sample]) -> dict[PreviewSlot, StoredPreview]:
        previews = {}
        for slot, sample in samples.items():
            with contextlib.suppress(FileNotFoundError):  # a restarted trainer deletes those past its checkpoint
                path = Path(sample.path)
                previews[slot] = StoredPreview(
                    file=self._outputs.key(path), step=sample.step, prompt=sample.prompt, sha256=sha256(path)
                )
        return previews
