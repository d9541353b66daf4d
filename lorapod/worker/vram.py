"""Making sure that a trainer's VRAM is back before the next one starts."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable

from lorapod.core.cancellation import uninterrupted
from lorapod.core.errors import JobError
from lorapod.hardware import nvml
from lorapod.hardware.device import card_indexes


class VramLedger:
    """Outlives a job, since a cancelled one posts no result in which to ask for a new worker."""

    def __init__(self) -> None:
        self._owed: dict[int, int] = {}  # the free bytes to wait for, by the card's index

    @property
    def leaked(self) -> bool:
        return bool(self._owed)

    @contextlib.asynccontextmanager
    async def lend(self, device: str, seconds_left: Callable[[], float] = lambda: math.inf) -> AsyncIterator[None]:
        await self._collect(seconds_left())
        if self.leaked:
            raise JobError(
                "gpu", "The last job's VRAM has not been released: restart this worker, and send the job again."
            )
        cards = {index: nvml.read_gpu(index) for index in card_indexes(device)}
        try:
            yield
        finally:
            self._owed = {index: card.free_bytes for index, card in cards.items() if card}
            await uninterrupted(self._collect(seconds_left()))

    async def _collect(self, seconds: float) -> None:
        limit = min(seconds, nvml.RELEASE_SECONDS)
        returned = await asyncio.gather(*(nvml.vram_returns(free, index, limit) for index, free in self._owed.items()))
        self._owed = dict(owed for owed, is_back in zip(self._owed.items(), returned, strict=True) if not is_back)
