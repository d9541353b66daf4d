"""What a job's events add up to: progress while it runs, and the facts for its result."""

import collections
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.formats import events
from lorapod.runpod_api.price import Price

log = logging.getLogger(__name__)
Progress = dict[str, Any]


class JobProgress:
    def __init__(self, name: str, on_progress: Callable[[Progress], None], started: float) -> None:
        self.name = name
        self.steps_total: int | None = None
        self.device: str | None = None
        self.plan: dict[str, Any] = {}
        self.gpu: str | None = None
        self.price: Price | None = None
        self.resumed_from: int | None = None
        self.captions: Path | None = None
        self.step: events.Step | None = None
        self.ready: events.Ready | None = None
        self.saved: events.Saved | None = None
        self.failure: events.Failed | None = None
        self.warnings: list[str] = []
        self.tracking_url: str | None = None
        self.usd_before: Callable[[], float] = lambda: 0  # of earlier attempts
        self.listeners = [on_progress]
        self._phase: events.PhaseName = "store"
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._started = self._since = started

    def add(self, event: events.Event) -> None:
        match event:
            case events.Phase():
                self._end_phase()
                self._phase = event.name
                self._report()
            case events.Step():
                self.step = event
                self._report()
            case events.Planned():
                self.plan = event.plan.model_dump()
            case events.Tracked():
                self.tracking_url = event.url
            case events.Ready():
                self.ready = event
            case events.Saved():
                self.saved = event
            case events.Failed():
                self.failure = event
            case events.Resumed() if self.resumed_from is None:  # not again when the trainer is restarted
                self.resumed_from = event.step
            case events.Warned() if event.message not in self.warnings:  # the trainer has logged it
                self.warnings.append(event.message)

    def warn(self, *messages: str) -> None:
        for message in messages:
            if message not in self.warnings:
                log.warning("%s", message)
                self.warnings.append(message)

    def timings(self) -> dict[str, float]:
        self._end_phase()
        return {phase: round(seconds, 3) for phase, seconds in self._seconds.items()}

    def _end_phase(self) -> None:
        now = time.monotonic()
        self._seconds[self._phase] += now - self._since
        self._since = now

    def _report(self) -> None:
        step = self.step
        left = self.steps_total - step.step if step and self.steps_total else None
        hours = (time.monotonic() - self._started) / 3600
        progress = {
            "job_name": self.name,
            "phase": self._phase,
            "step": step.step if step else self.resumed_from or 0,
            "steps_total": self.steps_total,
            "loss": step.loss if step else None,
            "seconds_per_step": round(step.seconds_per_step, 4) if step else None,
            "eta_seconds": round(left * step.seconds_per_step) if step and left is not None else None,
            "usd": self.price and round(self.usd_before() + self.price.usd_per_hour * hours, 4),
            "tracking_url": self.tracking_url,
        }
        for listener in self.listeners:
            listener(progress)
