"""Leaving what a run has learned to later jobs: its compiled graphs, and how long it took."""

import asyncio
import contextlib
from pathlib import Path

from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.plan import Plan
from lorapod.planning import quote, shared_cache
from lorapod.planning.planner import PlanResult
from lorapod.worker.train.progress import JobProgress


class CacheUpload:
    def __init__(self, settings: Settings, fit: PlanResult) -> None:
        self._settings, self._fit = settings, fit
        self._plans: list[Plan] = []
        self._written: dict[Path, int] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.Planned):
            self._plans.append(event.plan)
            self._has_new_graphs()
        elif isinstance(event, events.Phase) and (cache := self._has_new_graphs()):
            self._tasks.append(asyncio.create_task(shared_cache.send(self._settings, cache)))

    async def finish(self, record: JobProgress) -> None:
        """A run that was stopped, or changed its plan, says little about the next."""
        steps = self._fit.workload.process.train.steps
        if len(self._plans) == 1 and record.saved and record.saved.final and record.saved.step >= steps:
            settings, workload, (plan,) = self._settings, self._fit.workload, self._plans
            path, phases = shared_cache.timings_file(settings, workload, plan), record.timings()
            await shared_cache.fetch(settings, path)
            with contextlib.suppress(OSError):
                estimated = quote.estimate(workload, self._fit.machine, plan, phases.get("weights", 0))
                quote.remember(path, estimated, phases)
                await shared_cache.send(settings, path)
        await asyncio.gather(*self._tasks)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _has_new_graphs(self) -> Path | None:
        """The compile cache, if it has been written since the last look."""
        if not (self._plans and self._plans[-1].compile):
            return None
        path = shared_cache.compile_cache(self._settings, self._fit.workload, self._plans[-1])
        try:
            written = path.stat().st_mtime_ns
        except OSError:
            written = 0
        before, self._written[path] = self._written.get(path, written), written
        return path if written != before else None
