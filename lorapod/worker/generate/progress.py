"""What is known about a `generate` request so far, and its progress updates."""

import time
from collections.abc import Callable
from typing import Any

from lorapod.formats.generation import GenerationPlan
from lorapod.runpod_api.price import Price
from lorapod.worker.phases import PhasedProgress


class GenerateProgress(PhasedProgress):
    """A result can be made from this wherever the request is stopped."""

    def __init__(self, identity: dict[str, Any], on_progress: Callable[[dict[str, Any]], None], started: float) -> None:
        super().__init__(started)
        self.identity = identity  # the fields that every update and the result start with
        self._on_progress = on_progress
        self.price: Price | None = None
        self.plan: GenerationPlan | None = None
        self.distilled = False
        self.was_loaded = False
        self.images_total: int | None = None
        self.sampling_seconds: dict[int, float] = {}  # of each generated picture, by its index

    def add_picture(self, index: int, seconds: float) -> None:
        self.sampling_seconds[index] = seconds
        self.report()

    def cost(self) -> dict[str, Any]:
        price = self.price
        seconds = time.monotonic() - self._started
        return {
            "gpu": self.plan and self.plan.gpu,
            "seconds": round(seconds, 3),
            "usd_per_hour": price and price.usd_per_hour,
            "price_source": price and price.source,
            "usd": price and round(price.usd_per_hour * seconds / 3600, 6),
        }

    def report(self) -> None:
        done = len(self.sampling_seconds)
        eta_seconds = None
        if done and self.images_total:
            eta_seconds = round((self.images_total - done) * sum(self.sampling_seconds.values()) / done)
        update = {
            "phase": self._phase,
            "fraction": self._overall_fraction(done, self.images_total, setup_share=0.5),
            "images_done": done,
            "images_total": self.images_total,
            "eta_seconds": eta_seconds,
            "usd": self.cost()["usd"],
        }
        self._on_progress(self.identity | update)
