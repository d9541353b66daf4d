"""Reading the losses back from the device: every few seconds, between steps."""

import logging
import math
import statistics
import time

import torch
from torch import Tensor

from lorapod import events
from lorapod.errors import JobError
from lorapod.jobfile.schema import Process

log = logging.getLogger(__name__)
READ_SECONDS = 2.0


class Meter:
    def __init__(self, process: Process, losses: list[float], emit: events.Emit) -> None:
        self._steps, self._log_every, self._emit = process.train.steps, process.logging.log_every, emit
        self._waiting: list[Tensor] = []
        self.losses = losses  # one for each step that has been read, earlier runs' too
        self.seconds_per_step = 0.0
        self._since = time.monotonic()

    def add(self, loss: Tensor, unusual_seconds: float = 0) -> None:
        """`unusual_seconds` of this step, such as a compile's, say nothing about the next."""
        self._since += unusual_seconds
        self._waiting.append(loss)
        if time.monotonic() - self._since >= READ_SECONDS:
            self.read()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def read(self) -> None:
        """Waits for the device. Raises if a loss since the last read is not finite."""
        if not self._waiting:
            return
        losses: list[float] = torch.stack(self._waiting).tolist()
        first_read, seconds = not self.seconds_per_step, (time.monotonic() - self._since) / len(losses)
        self.seconds_per_step = seconds
        self._waiting.clear()
        self.restart_clock()
        before = len(self.losses)
        for step, loss in enumerate(losses, before + 1):
            if not math.isfinite(loss):
                raise JobError("diverged", f"The loss became {loss} at step {step}: lower learning_rate.")
        self.losses += losses
        step, mean = len(self.losses), statistics.fmean(losses)
        self._emit(events.Step(step=step, loss=mean, seconds_per_step=seconds))
        due = self._log_every and step // self._log_every > before // self._log_every
        if due or first_read or step == self._steps:
            log.info("Step %d of %d: loss %.4f, %.3f s a step", step, self._steps, mean, seconds)
