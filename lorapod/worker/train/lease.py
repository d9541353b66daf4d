"""Whom a name in the store belongs to, what has been spent on it, and which worker may write to it.

An attempt claims the name once it has shown that it is the same job. The latest claim wins, since RunPod sends a
job again only when it has given up on the last worker. An earlier one notices before its next upload, and stops.
"""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import Callable, Sequence

from lorapod.core.errors import JobError
from lorapod.formats import records
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.output_folder import OutputFolder, checkpoints_among
from lorapod.formats.records import RESUME, Attempt, StoredCaptions, StoredResult, StoredSave
from lorapod.run_state import fingerprint
from lorapod.stores.base import Files
from lorapod.stores.client import StoreClient

BEAT_SECONDS = 50.0  # 72 commits an hour, which leaves room in the Hub's quota
LOOK_SECONDS = {"folder": 1.0, "s3": 10.0, "hf": 10.0}  # between looks for a later claim


class JobLease:
    def __init__(self, store: StoreClient, outputs: OutputFolder, started: float, *, guarded: bool = True) -> None:
        """Unless `guarded`, any job may have the name, whatever is stored under it."""
        self.store, self._outputs, self._started, self.guarded = store, outputs, started, guarded
        self.own = Attempt(id=uuid.uuid4().hex[:16], beat_seconds=BEAT_SECONDS)
        self.keys: set[str] = set()  # at the top and in resume/
        self.result: StoredResult | None = None
        self.finished: StoredResult | None = None
        self.captions: dict[str, str] = {}
        self.earlier_log = b""
        self.begun = False  # this attempt may have a record in the store
        self.write_seconds = math.inf  # the quickest so far
        self._others: dict[str, Attempt] = {}
        self._settled: set[str] = set()  # attempts whose records no longer matter
        self._writing, self._reading, self._changed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self.on_read: Callable[[], object] = lambda: None  # the other attempts may have spent more

    @property
    def others(self) -> list[Attempt]:
        return sorted(self._others.values(), key=lambda attempt: attempt.rank)

    @property
    def superseded(self) -> bool:
        return bool(self.own.claim) and any(other.rank > self.own.rank for other in self._others.values())

    @property
    def owner(self) -> Fingerprint | None:
        """Of the job that has the name. One that ended with nothing to lose has given it up."""
        claims = [a for a in self.others if a.claim and (not self.own.claim or a.rank < self.own.rank)]
        has_work = bool(checkpoints_among(self.keys) or self._outputs.saves_among(self.keys))
        if claims and (has_work or claims[-1].is_live):
            return claims[-1].fingerprint
        result = self.finished or self.result
        return result.fingerprint if result and has_work and "weights" in result.fingerprint else None

    @property
    def newest_save(self) -> StoredSave | None:
        same = [a for a in self.others if not fingerprint.differences(a.fingerprint, self.own.fingerprint)]
        saves = (attempt.save for attempt in (self.own, *reversed(same)) if attempt.save)
        return next((save for save in saves if all(lora.file in self.keys for lora in save.loras + save.picks)), None)

    def spent_before(self) -> tuple[float, float]:
        """The other attempts' seconds and dollars. One that knew no price is charged this one's."""
        rates = [self.own.usd_per_hour or 0 if a.usd_per_hour is None else a.usd_per_hour for a in self.others]
        seconds = [attempt.charged_seconds for attempt in self.others]
        return sum(seconds), sum(rate * part / 3600 for rate, part in zip(rates, seconds, strict=True))

    async def read(self) -> None:
        self.keys = set(await self.store.keys(""))
        await self._read_attempts(everything=True)
        wanted = {records.RESULT, records.FINISHED, records.CAPTIONS, records.LOG}
        files = await self.store.read(sorted(wanted & self.keys))
        self.result = records.parse(StoredResult, records.RESULT, files)
        results = (self.result, records.parse(StoredResult, records.FINISHED, files))
        self.finished = next((result for result in results if result and result.finished), None)
        self.captions = (records.parse(StoredCaptions, records.CAPTIONS, files) or StoredCaptions()).captions
        self.earlier_log = files.get(records.LOG, b"")

    def require_same(self, part: Fingerprint) -> None:
        """Adds to this job's fingerprint. Raises if the name belongs to a job that differs from it so far."""
        self.own.fingerprint = self.own.fingerprint | part
        if not self.guarded:
            return
        if (owner := self.owner) is not None:
            fingerprint.require_same(owner, self.own.fingerprint, self.store.location)
        elif not checkpoints_among(self.keys):  # a checkpoint names its job itself
            self._outputs.require_unfinished(self.keys, self.store.location)

    async def begin(self) -> list[str]:
        """Tries the store for writing, and keeps this attempt's spend in it from then on. Returns warnings."""
        warnings = await self.store.prepare()
        try:
            self.begun = True
            await self.write()
        except JobError:
            self.begun = False
            raise
        self._tasks = [asyncio.create_task(work) for work in (self._keep_writing(), self._keep_looking())]
        return warnings

    async def claim(self) -> None:
        await self.read()
        self.require_same({})
        self.own.claim = 1 + max((attempt.claim for attempt in self.others), default=0)
        self.own.from_step = max(checkpoints_among(self.keys), default=0)
        await self.write()
        # Of two workers that claim at once, at least one sees the other here.
        await self.require_claim()
        self.require_same({})

    async def require_claim(self) -> None:
        await self._read_attempts()
        if self.superseded:
            raise self.taken_over()

    def taken_over(self) -> JobError:
        return JobError(
            "conflict",
            f"Another worker has taken over {self.store.location}, as the job was sent again: follow that job.",
        )

    async def put(self, files: Files, outdated: Sequence[str] = ()) -> None:
        await self.require_claim()
        await self.store.put(files, outdated)
        async with self._reading:
            self.keys = (self.keys | files.keys()) - set(outdated)

    def note_change(self) -> None:
        """Has this attempt's record written before its time, except where commits are rationed."""
        if self.store.place.kind != "hf":
            self._changed.set()

    async def write(self) -> None:
        async with self._writing:
            started = time.monotonic()
            self.own.seconds, self.own.updated = round(started - self._started, 3), round(time.time(), 3)
            await self.store.put({self.own.key: self.own.dump()})
            self.write_seconds = min(self.write_seconds, time.monotonic() - started)

    async def end(self, how: str) -> None:
        await self.close()
        self.own.ended = how
        await self.write()

    async def withdraw(self) -> None:
        """As if this attempt had never been."""
        await self.close()
        await self.store.put({}, [self.own.key])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_writing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._started + self.own.seconds + self.own.beat_seconds - time.monotonic()):
                    await self._changed.wait()
            self._changed.clear()
            with contextlib.suppress(JobError):  # an outage is reported where it is first met
                await self.write()

    async def _keep_looking(self) -> None:
        """A trainer that writes straight into the store, or an upload under way, passes no other check."""
        while True:
            await asyncio.sleep(LOOK_SECONDS[self.store.place.kind])
            with contextlib.suppress(JobError):
                await self._read_attempts()

    async def _read_attempts(self, *, everything: bool = False) -> None:
        async with self._reading:  # or an older listing could replace a newer one
            await self._read_resume_folder(everything=everything)

    async def _read_resume_folder(self, *, everything: bool) -> None:
        listed = await self.store.keys(RESUME)
        self.keys = {key for key in self.keys if not key.startswith(f"{RESUME}/")} | set(listed)
        keys = [key for key in listed if key.startswith(records.ATTEMPT) and key != self.own.key]
        files = await self.store.read([key for key in keys if everything or key not in self._settled])
        read = {key: attempt for key in files if (attempt := records.parse(Attempt, key, files))}
        self._settled |= {
            key for key, attempt in read.items() if attempt.ended or (attempt.claim and not attempt.is_live)
        }
        self._others = {key: attempt for key, attempt in (self._others | read).items() if key in keys}
        self.on_read()
