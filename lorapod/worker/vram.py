"""Making sure that one process has released its VRAM before the next one starts."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable

from lorapod.core.cancellation import run_uninterrupted
from lorapod.core.errors import JobError
from lorapod.hardware import nvml
from lorapod.hardware.device import gpu_indexes

FreeBytes = dict[int, int]  # by the GPU's index


class VramGuard:
    """The record of VRAM that has not been released.

    It outlives a job, because a cancelled job posts no result in which it could ask for a new worker.
    """

    def __init__(self) -> None:
        self._expected_free_bytes: FreeBytes = {}  # of each GPU whose VRAM is not back yet

    @property
    def leaked(self) -> bool:
        return bool(self._expected_free_bytes)

    @contextlib.asynccontextmanager
    async def using(self, device: str, seconds_left: Callable[[], float] = lambda: math.inf) -> AsyncIterator[None]:
        """Wait for earlier VRAM to be released before the block, and for the block's own VRAM after it."""
        free_before = await self.before_use(device, seconds_left())
        try:
            yield
        finally:
            await self.after_use(free_before, seconds_left())

    async def before_use(self, device: str, seconds_left: float) -> FreeBytes:
        """Wait for earlier VRAM to be released, and return what is free. Raise if it is not released."""
        await self._wait_for_release(seconds_left)
        if self.leaked:
            raise JobError(
                "gpu", "The last job's VRAM has not been released. Restart this worker, and send the job again."
            )
        gpus = {index: nvml.read_gpu(index) for index in gpu_indexes(device)}
        return {index: gpu.free_bytes for index, gpu in gpus.items() if gpu}

    async def after_use(self, free_before: FreeBytes, seconds_left: float) -> None:
        """Wait until as much VRAM is free as before a process that has ended. What stays in use counts as leaked."""
        self._expected_free_bytes = free_before
        await run_uninterrupted(self._wait_for_release(seconds_left))

    async def _wait_for_release(self, seconds_left: float) -> None:
        timeout = min(seconds_left, nvml.RELEASE_SECONDS)
        expected = self._expected_free_bytes
        waits = [nvml.wait_for_vram_release(free_bytes, index, timeout) for index, free_bytes in expected.items()]
        released = dict(zip(expected, await asyncio.gather(*waits), strict=True))
        self._expected_free_bytes = {index: free_bytes for index, free_bytes in expected.items() if not released[index]}
