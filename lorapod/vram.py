"""Making sure that a trainer's VRAM is back before the next one starts."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable

from lorapod import gpu
from lorapod.device import card_of, cuda_index
from lorapod.errors import JobError
from lorapod.process.waiting import uninterrupted


class VramLedger:
    """Outlives a job, since a cancelled one posts no result in which to ask for a new worker."""

    def __init__(self) -> None:
        self._owed: tuple[int, int] | None = None  # the free bytes to wait for, and the card's index

    @property
    def leaked(self) -> bool:
        return self._owed is not None

    @contextlib.asynccontextmanager
    async def lend(self, device: str, seconds_left: Callable[[], float] = lambda: math.inf) -> AsyncIterator[None]:
        await self._collect(seconds_left())
        if self.leaked:
            raise JobError(
                "gpu", "The last job's VRAM has not been released: restart this worker, and send the job again."
            )
        card = card_of(device)
        try:
            yield
        finally:
            self._owed = (card.free_bytes, cuda_index(device)) if card else None
            await uninterrupted(self._collect(seconds_left()))

    async def _collect(self, seconds: float) -> None:
        if self._owed and await gpu.vram_returns(*self._owed, min(seconds, gpu.RELEASE_SECONDS)):
            self._owed = None
