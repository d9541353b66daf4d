"""Reading the losses and the skipped steps back from the device: every few seconds, between steps."""

import logging
import math
import statistics
import time

import torch
from torch import Tensor

from lorapod.config.schema import ProcessConfig
from lorapod.formats import events
from lorapod_trainer.train.skipped_steps import SkippedSteps

log = logging.getLogger(__name__)
READ_SECONDS = 2.0


class LossMeter:
    def __init__(self, process: ProcessConfig, losses: list[float], skips: SkippedSteps, emit: events.Emit) -> None:
        self._steps = process.train.steps
        self._log_every = process.logging.log_every
        self._skips = skips
        self._emit = emit
        self._waiting: list[Tensor] = []  # each step's loss, and then whether it was skipped
        self.losses = losses  # one for each step that has been read, earlier runs' too
        self.bad_losses_in_a_row = 0  # NaN or infinite ones, up to the last step that has been read
        self.seconds_per_step = 0.0
        self._since = time.monotonic()

    def add(self, loss: Tensor, skipped: Tensor, unusual_seconds: float = 0) -> None:
        """`unusual_seconds` of this step, such as a compile's, say nothing about the next."""
        self._since += unusual_seconds
        self._waiting += [loss, skipped]
        if time.monotonic() - self._since >= READ_SECONDS:
            self.read()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def read(self) -> None:
        """Wait for the device, and report the steps since the last read. Raises if the job has diverged."""
        if not self._waiting:
            return
        values: list[float] = torch.stack(self._waiting).tolist()
        losses, skipped = values[::2], values[1::2]
        is_first_read = not self.seconds_per_step
        self.seconds_per_step = (time.monotonic() - self._since) / len(losses)
        self._waiting.clear()
        self.restart_clock()
        before = len(self.losses)
        self._record(losses)
        self._skips.add([step for step, flag in enumerate(skipped, before + 1) if flag == 1])
        step = len(self.losses)
        mean = statistics.fmean(self.losses[before:])
        self._emit(events.Step(step=step, loss=mean, seconds_per_step=self.seconds_per_step))
        is_due = self._log_every and step // self._log_every > before // self._log_every
        if is_due or is_first_read or step == self._steps:
            log.info("Step %d of %d: loss %.4f, %.3f s a step", step, self._steps, mean, self.seconds_per_step)

    def _record(self, losses: list[float]) -> None:
        """Curves and JSON have no place for NaN, so such a step repeats the loss of the step before it."""
        for loss in losses:
            if math.isfinite(loss):
                self.bad_losses_in_a_row = 0
                self.losses.append(loss)
            else:
                self.bad_losses_in_a_row += 1
                self.losses.append(self.losses[-1] if self.losses else next(filter(math.isfinite, losses), 0.0))
