"""Collecting a job's events into its progress updates and the facts for its result."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.formats import events
from lorapod.runpod_api.price import Price
from lorapod.worker.phases import PhasedProgress

ProgressUpdate = dict[str, Any]


class JobProgress(PhasedProgress):
    """What is known about an attempt so far. A result can be made from it wherever the attempt is stopped."""

    def __init__(
        self,
        name: str,
        on_progress: Callable[[ProgressUpdate], None],
        started: float,
        *,
        steps_total: int | None = None,
        other_attempts_usd: Callable[[], float] = lambda: 0,
    ) -> None:
        super().__init__(started)
        self._name = name
        self._on_progress = on_progress
        self._steps_total = steps_total
        self._other_attempts_usd = other_attempts_usd

        # From the worker's stages, for the result.
        self.price: Price | None = None
        self.gpu_name: str | None = None
        self.device: str | None = None
        self.plan: dict[str, Any] = {}  # the trainer replaces it with the plan that it follows
        self.captions_folder: Path | None = None

        # About the store, from the start of training.
        self.stored_step: Callable[[], int] = lambda: 0
        self.unstored_seconds: Callable[[], float] = lambda: 0
        self.previews: list[dict[str, Any]] = []

        # From the trainer's events: the latest of each kind.
        self.resumed_from: int | None = None
        self.ready: events.Ready | None = None
        self.step: events.Step | None = None
        self.saved: events.Saved | None = None
        self.tracking_url: str | None = None

    def add(self, event: events.Event) -> None:
        match event:
            case events.Phase():
                self.start_phase(event.name)
            case events.Step():
                self.step = event
                self.report()
            case events.Planned():
                self.plan = event.plan.model_dump()
            case events.Tracked():
                self.tracking_url = event.url
            case events.Ready():
                self.ready = event
            case events.Saved():
                self.saved = event
            case events.Resumed() if self.resumed_from is None:  # a restart of the trainer does not change it
                self.resumed_from = event.step
            case events.Warned() if event.message not in self.warnings:  # the trainer has logged it already
                self.warnings.append(event.message)

    def report(self) -> None:
        """Send a progress update."""
        latest = self.step
        step = latest.step if latest else self.resumed_from or 0
        update: ProgressUpdate = {
            "job_name": self._name,
            "phase": self._phase,
            "fraction": self._overall_fraction(step, self._steps_total, setup_share=0.1),
            "step": step,
            "stored_step": self.stored_step(),
            "unstored_seconds": round(self.unstored_seconds()),
            "steps_total": self._steps_total,
            "loss": None,
            "seconds_per_step": None,
            "eta_seconds": None,
            "usd": self._usd_so_far(),
            "tracking_url": self.tracking_url,
            "previews": self.previews,
        }
        if latest:
            update["loss"] = latest.loss
            update["seconds_per_step"] = round(latest.seconds_per_step, 4)
            if self._steps_total:
                update["eta_seconds"] = round((self._steps_total - latest.step) * latest.seconds_per_step)
        self._on_progress(update)

    def _usd_so_far(self) -> float | None:
        if self.price is None:
            return None
        hours = (time.monotonic() - self._started) / 3600
        return round(self._other_attempts_usd() + self.price.usd_per_hour * hours, 4)
