"""What a worker keeps from one `generate` request for the next: the loaded model, its store and its price."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.generation import GenerationPlan, GenerationTask
from lorapod.hardware.machine import Machine
from lorapod.process.generator import Generator
from lorapod.process.standby import Standby
from lorapod.runpod_api.price import NoPriceError, Price, find_price
from lorapod.stores.base import StoreLocation
from lorapod.worker.kept_store import KeptStore
from lorapod.worker.vram import FreeBytes, VramGuard

_PRICE_SECONDS = 3600  # how long the answer of a price look-up is used


@dataclass(kw_only=True)
class KnownWeights:
    """Base weights that have been found and checked, and what planning has learned about them."""

    model: str
    description: object  # what the request said about them
    paths: Mapping[str, Path]  # by component
    warnings: list[str]
    overestimated_bytes: int = 0  # of free VRAM, as running out of memory has shown
    planned_for: object = None
    plan: GenerationPlan | None = None


class WarmState:
    """The worker's holder of the generating process. Only a request that has the worker's job lock may change it."""

    def __init__(self, standby: Standby | None = None, vram: VramGuard | None = None) -> None:
        self.generator = Generator(standby or Standby())
        self.weights: KnownWeights | None = None
        self._vram = vram or VramGuard()
        self._free_before: FreeBytes | None = None  # from before the process started, until its VRAM is back
        self._store: KeptStore | None = None
        self._price: Price | NoPriceError = NoPriceError()
        self._price_found_at = -math.inf

    def describe(self) -> dict[str, Any] | None:
        """Say what is loaded. The weights' paths are left out, because they may be another caller's."""
        base = self.generator.loaded
        if base is None:
            return None
        return {"model": base.model, **base.plan.placement.model_dump(include={"device", "dtype", "qtype"})}

    def loaded_weights(self, description: object) -> KnownWeights | None:
        """Return the weights of this description, if they are loaded and none of their files has changed."""
        known = self.weights
        if known and known.description == description and self.generator.placement_of(known.model, known.paths):
            return known
        return None

    async def idle_machine(self, device: str) -> Machine:
        """Measure this machine. The memory of the loaded model counts as free."""
        loaded = self.generator.loaded
        if loaded is None or loaded.plan.placement.device != device:
            await self.unload()
        return await self.generator.idle_machine(device)

    async def generate(
        self,
        settings: Settings,
        task: GenerationTask,
        on_event: events.Emit,
        stop: asyncio.Event,
        seconds_left: Callable[[], float],
    ) -> None:
        """Run a task. The VRAM of a process that stays alive is no leak, and that of one that ends must come back."""
        if self._free_before is None:
            self._free_before = await self._vram.before_use(task.base.plan.placement.device, seconds_left())
        try:
            await self.generator.run(settings, task, on_event=on_event, stop=stop)
        finally:
            if self.generator.loaded is None:
                await self.unload(seconds_left())

    async def unload(self, seconds_left: float = math.inf) -> None:
        """End the generating process, and wait until its VRAM is free."""
        await self.generator.unload()
        free_before = self._free_before
        self._free_before = None
        if free_before is not None:
            await self._vram.after_use(free_before, seconds_left)

    async def release(self) -> None:
        """Give up all that is kept: the model, the store's helper processes, and the cached LoRAs."""
        await self.unload()
        await self._close_store()

    def forget_loras(self) -> None:
        """Delete the cached LoRAs. The model and the store stay open."""
        if self._store:
            self._store.trim_cache(0)

    async def open_store(self, settings: Settings, location: StoreLocation) -> KeptStore:
        if self._store is None or not self._store.serves(location):
            await self._close_store()
            self._store = KeptStore(settings, location)
            await asyncio.sleep(0)  # a task that is cancelled before its start would clean nothing up
        return self._store

    async def own_price(self, settings: Settings, *, is_needed: bool) -> Price:
        """Return this worker's price, or raise NoPriceError. A failed look-up is repeated only if it `is_needed`."""
        if settings.usd_per_hour is not None:
            return find_price(settings, 1)
        is_old = time.monotonic() - self._price_found_at > _PRICE_SECONDS
        if is_old or (is_needed and isinstance(self._price, NoPriceError)):
            try:
                self._price = await asyncio.to_thread(find_price, settings, 3 if is_needed else 1)
            except NoPriceError as error:
                self._price = error
            self._price_found_at = time.monotonic()
        if isinstance(self._price, NoPriceError):
            raise NoPriceError(str(self._price))
        return self._price

    async def _close_store(self) -> None:
        store = self._store
        self._store = None
        if store:
            await store.close()
