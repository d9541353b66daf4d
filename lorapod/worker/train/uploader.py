"""Uploading a job's saves beside its training: one at a time, and of those that wait only the newest."""

import asyncio
import collections
import contextlib
import logging
import math
import time
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.formats import events, records
from lorapod.formats.output_folder import OutputFolder, checkpoints_among, preview_slot
from lorapod.formats.records import StoredPreview
from lorapod.models import Expert
from lorapod.worker.deadline import Deadline
from lorapod.worker.train.job_log import JobLog
from lorapod.worker.train.lease import JobLease
from lorapod.worker.train.pending_uploads import PendingUpload

log = logging.getLogger(__name__)
_AFTER_FAILURE_SECONDS = 15.0


class Uploader:
    def __init__(
        self,
        outputs: OutputFolder,
        experts: list[Expert],
        ledger: JobLease,
        job_log: JobLog,
        deadline: Deadline,
        *,
        saves_to_keep: int,
        interval: float,
        in_place: bool,
    ) -> None:
        self._outputs, self._experts = outputs, experts
        self._ledger, self._log, self._deadline = ledger, job_log, deadline
        self._saves_to_keep, self._interval, self._in_place = saves_to_keep, interval, in_place
        self.previews: dict[tuple[int, int], StoredPreview] = {}  # in the store, by step and prompt
        self.stale: list[str] = []  # previews to prune
        self._new_previews: dict[tuple[int, int], events.Sample] = {}
        self._waiting: PendingUpload | None = None
        self._sending: asyncio.Task[None] | None = None
        self._sending_since = self._due = self._previews_due = 0.0
        self._durations: collections.deque[float] = collections.deque(maxlen=2)
        self._closing = self._round_is_drawn = False

    def upload_seconds(self, guess: float) -> float:
        """What the next save will take to upload; `guess` until one has been timed."""
        running = time.monotonic() - self._sending_since if self._sending else 0
        return max(running, *self._durations or [guess])

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.Sample) and (slot := preview_slot(self._outputs.key(event.path))):
            self._new_previews[slot] = event
        elif isinstance(event, events.Saved):
            self._queue(event)
        elif isinstance(event, events.Step):
            self._round_is_drawn = bool(self._new_previews)

    def finish(self) -> None:
        """No more saves will come: `run` sends what is left, and returns or raises."""
        self._closing = True

    async def run(self) -> None:
        while self._waiting or not self._closing:
            if self._waiting and (time.monotonic() >= self._due or self._is_urgent(self._waiting)):
                await self._try_sending()
            elif self._round_is_drawn and time.monotonic() >= self._previews_due and not self._deadline.stop.is_set():
                await self._try_previews()
            else:
                await asyncio.sleep(0.05)
        if self._new_previews or self.stale:
            await self._put_with_previews({}, [])

    def _queue(self, saved: events.Saved) -> None:
        path = self._outputs.checkpoint(saved.step)
        is_new = saved.seconds is not None or saved.step not in checkpoints_among(self._ledger.keys)
        parcel = PendingUpload(self._outputs, saved, self._experts, checkpoint=is_new and path.exists())
        if not self._in_place:
            parcel.hold()
        if self._waiting:
            self._waiting.release()
        self._waiting = parcel
        # The last save goes ahead of the one in flight, unless that is the only one that can still arrive.
        has_time = self._deadline.left() > max(self._durations, default=math.inf)
        if self._sending and (saved.final or (self._deadline.stop.is_set() and has_time)):
            self._sending.cancel()

    def _is_urgent(self, parcel: PendingUpload) -> bool:
        failing = self._ledger.store.failure is not None
        return self._closing or (not failing and (parcel.saved.final or self._deadline.stop.is_set()))

    async def _try_sending(self) -> None:
        parcel, self._waiting = self._waiting, None
        assert parcel is not None
        self._sending, self._sending_since = asyncio.create_task(self._send(parcel)), time.monotonic()
        try:
            await self._sending
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        except (JobError, OSError) as error:
            if isinstance(error, JobError) and error.code in ("store", "disk_full") and not self._closing:
                self._waiting, self._due = self._waiting or parcel, time.monotonic() + _AFTER_FAILURE_SECONDS
            elif not await self._newer_comes():
                raise
        finally:
            self._sending = None
            if self._waiting is not parcel:
                parcel.release()

    async def _try_previews(self) -> None:
        """So that someone who watches need not wait for the next save, which takes along what fails here."""
        pause = (
            self._interval if self._ledger.store.place.kind == "hf" else self._interval / 5
        )  # the Hub counts commits
        self._round_is_drawn, self._previews_due = False, time.monotonic() + pause
        if self._new_previews and not self._ledger.store.failure:
            self._sending, self._sending_since = asyncio.create_task(self._put_with_previews({}, [])), time.monotonic()
            try:
                await asyncio.gather(self._sending, return_exceptions=True)
            finally:
                self._sending = None

    async def _newer_comes(self) -> bool:
        """A save that is unsound, or was pruned unsent, matters only if it is the last."""
        self._sending = None
        while not (self._waiting or self._closing):
            await asyncio.sleep(0.05)
        return self._waiting is not None

    async def _send(self, parcel: PendingUpload) -> None:
        """The LoRAs go first, as they are what the caller came for, and a tenth of the size."""
        ledger, step, started = self._ledger, parcel.saved.step, time.monotonic()
        save = await asyncio.to_thread(parcel.verified)
        outdated = self._outputs.outdated(
            ledger.keys | parcel.loras.keys() | parcel.checkpoint.keys(), parcel.saved, self._saves_to_keep
        )
        old_checkpoints = list(checkpoints_among(outdated).values())
        if save.final and ledger.store.place.kind == "hf":  # there it would hold gigabytes of the quota for good
            old_checkpoints = [key for old, key in checkpoints_among(ledger.keys).items() if old < step]
        if ledger.own.save != save:  # or this is a second try
            earlier = [*ledger.own.save.loras, *ledger.own.save.picks] if ledger.own.save else []
            sent = {pick.file for pick in save.picks if pick in earlier and pick.file in ledger.keys}
            loras = {key: path for key, path in parcel.loras.items() if key not in sent}
            await self._put_with_previews(loras, [key for key in outdated if key not in old_checkpoints])
            ledger.own.save = save
            ledger.note_change()
        if parcel.checkpoint:
            await ledger.put(parcel.checkpoint, old_checkpoints)
        if parcel.checkpoint or not self._outputs.checkpoints():
            self._durations.append(time.monotonic() - started)
            self._due = started + self._interval
        if not self._in_place:
            log.info("Stored step %d in %s", step, ledger.store.location)

    async def _put_with_previews(self, loras: dict[str, Path], outdated: list[str]) -> None:
        new, stale = dict(self._new_previews), list(self.stale)
        previews = await asyncio.to_thread(self._described, new)
        replaced = [old.file for slot, p in previews.items() if (old := self.previews.get(slot)) and old.file != p.file]
        files: dict[str, Path | bytes] = {records.LOG: self._log.after(self._ledger.earlier_log), **loras}
        files |= {preview.file: self._outputs.folder / preview.file for preview in previews.values()}
        if self._outputs.job_file.exists():
            files[self._outputs.job_file.name] = self._outputs.job_file
        if not self._in_place and self._outputs.metrics.exists():  # as bytes, since the next save replaces the file
            files[self._outputs.metrics.name] = await asyncio.to_thread(self._outputs.metrics.read_bytes)
        await self._ledger.put(files, [*outdated, *stale, *replaced])
        self.previews |= previews
        self.stale = self.stale[len(stale) :]
        self._new_previews = {slot: event for slot, event in self._new_previews.items() if new.get(slot) is not event}

    def _described(self, samples: dict[tuple[int, int], events.Sample]) -> dict[tuple[int, int], StoredPreview]:
        previews = {}
        for slot, sample in samples.items():
            with contextlib.suppress(FileNotFoundError):  # a restarted trainer clears those past its checkpoint
                path = Path(sample.path)
                previews[slot] = StoredPreview(
                    file=self._outputs.key(path), step=sample.step, prompt=sample.prompt, sha256=sha256(path)
                )
        return previews
