"""Sharing a run's compiled graphs and its timings with later jobs, through the operator's store."""

import asyncio
import contextlib
from pathlib import Path

from lorapod.core.cancellation import StoppedError, run_until_stopped
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.plan import Plan
from lorapod.planning import quote, shared_cache
from lorapod.planning.planner import PlanResult
from lorapod.worker.train.progress import JobProgress


class CacheUpload:
    """The background uploads of one run to the shared cache."""

    def __init__(self, settings: Settings, fit: PlanResult) -> None:
        self._settings = settings
        self._fit = fit
        self._plans: list[Plan] = []  # all that the trainer has announced
        self._modified_times: dict[Path, int] = {}  # of each compile cache, when it was last checked
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, event: events.Event) -> None:
        """Upload the compile cache at the start of a phase, if the trainer has written to it."""
        if isinstance(event, events.Planned):
            self._plans.append(event.plan)
            self._changed_compile_cache()  # to learn its time before the trainer compiles
        elif isinstance(event, events.Phase):
            cache = self._changed_compile_cache()
            if cache:
                self._tasks.append(asyncio.create_task(shared_cache.send(self._settings, cache)))

    def finish(self, progress: JobProgress) -> None:
        """Start to upload the run's timings. A run that was stopped, or changed its plan, says little about others."""
        saved = progress.saved
        trained_all_steps = saved and saved.final and saved.step >= self._fit.workload.process.train.steps
        if trained_all_steps and len(self._plans) == 1:
            self._tasks.append(asyncio.create_task(self._upload_timings(self._plans[0], progress)))

    async def wait(self, stop: asyncio.Event) -> None:
        """Wait for the uploads, unless the job must stop."""
        with contextlib.suppress(StoppedError):
            await run_until_stopped(stop.is_set, self._wait_for_all())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _wait_for_all(self) -> None:
        await asyncio.gather(*self._tasks)

    async def _upload_timings(self, plan: Plan, progress: JobProgress) -> None:
        workload = self._fit.workload
        timings = progress.timings()
        path = shared_cache.timings_file(self._settings, workload, plan)
        await shared_cache.fetch(self._settings, path)
        with contextlib.suppress(OSError):
            estimate = quote.estimate(workload, self._fit.machine, plan, timings.get("weights", 0))
            quote.remember(path, estimate, timings)
            await shared_cache.send(self._settings, path)

    def _changed_compile_cache(self) -> Path | None:
        """Return the current plan's compile cache, if it has been written since the last call."""
        if not (self._plans and self._plans[-1].compile):
            return None
        path = shared_cache.compile_cache(self._settings, self._fit.workload, self._plans[-1])
        try:
            modified = path.stat().st_mtime_ns
        except OSError:
            modified = 0
        previous = self._modified_times.get(path, modified)
        self._modified_times[path] = modified
        return path if modified != previous else None
