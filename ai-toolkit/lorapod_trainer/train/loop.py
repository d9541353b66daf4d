"""The training loop. It names no model family."""

import contextlib
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.config.checks import expert_turns
from lorapod.formats.metrics import TrainingHistory
from lorapod_trainer.batch import Batch
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.runtime.distributed import NoRoomError, ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.evaluate import Evaluator
from lorapod_trainer.train.loss_meter import LossMeter
from lorapod_trainer.train.previews import Previewer
from lorapod_trainer.train.saver import Saver
from lorapod_trainer.train.skipped_steps import SkippedSteps
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Parts:
    stepper: Stepper
    batches: Batches
    previewer: Previewer
    evaluator: Evaluator
    history: TrainingHistory
    picks: BestWeights
    meter: LossMeter
    skips: SkippedSteps
    saver: Saver
    group: ProcessGroup


def train(job: TrainerJob, parts: Parts, reporter: Reporter) -> bool:
    """False if a signal stopped it early, in which case the steps so far are saved, as they are at NoRoomError."""
    process, step = job.process, parts.stepper.steps_done
    with (
        _stop_requests() as stop,
        contextlib.closing(parts.batches.stream(step * process.train.gradient_accumulation)) as stream,
        contextlib.closing(parts.saver),
    ):
        try:
            return _Loop(job, parts, reporter, stop, stream).run()
        finally:
            parts.skips.warn()


class _Loop:
    def __init__(
        self, job: TrainerJob, parts: Parts, reporter: Reporter, stop: threading.Event, stream: Iterator[Batch]
    ) -> None:
        self._process, self._parts, self._reporter = job.process, parts, reporter
        self._stop, self._stream = stop, stream
        self._saves = _SaveTimes(job, self._step)
        self._is_saved = True

    def run(self) -> bool:
        parts, no_room = self._parts, False
        if self._step:  # the last run may have died between its checkpoint and its LoRAs
            parts.saver.save(parts.history, with_checkpoint=False)
        try:
            if not parts.evaluator.can_wait():
                self._evaluate()
            self._is_saved |= not self._step  # nothing has been learned
            if parts.group.from_first(lambda: parts.previewer.due_at_start(self._step, is_last=self._has_ended())):
                self._preview()
            while not (self._has_ended() or self._stopping()):
                save_due = self._take_steps()
                if self._step == self._process.train.steps and parts.skips.count == self._updates:
                    raise parts.skips.diverged()
                self._evaluate()
                if save_due or self._has_ended():
                    self._save()
                if parts.previewer.due(self._step, is_last=self._has_ended()):
                    self._preview()
        except NoRoomError:
            no_room = True
            parts.meter.read()
        self._save()
        self._reporter.phase("saving")
        parts.saver.wait()
        if no_room and not self._stopping():
            raise NoRoomError("training")
        if parts.history.has_stalled(self._process):
            log.info("Stopping at step %d, as the held-out loss no longer falls", self._step)
        for expert in parts.history.unimproved() if self._has_ended() else ():
            self._reporter.warn(
                f"The held-out loss{f' of {expert}' * bool(expert)} never fell below where it started: lower "
                "learning_rate or validation.every, or add pictures."
            )
        return self._has_ended()

    @property
    def _step(self) -> int:
        return self._parts.stepper.steps_done

    @property
    def _updates(self) -> int:
        return math.ceil(self._step / self._process.train.gradient_accumulation_steps)

    def _has_ended(self) -> bool:
        return self._parts.history.has_ended(self._step, self._process, len(self._parts.stepper.denoiser.loras))

    def _stopping(self) -> bool:
        """Processes hear of a stop at different moments, and must act on it at the same one."""
        return self._parts.group.any(self._stop.is_set())[0]

    def _take_steps(self) -> bool:
        """Until anything else is due. Returns whether a save is."""
        parts, meter = self._parts, self._parts.meter
        self._reporter.phase("training")
        meter.restart_clock()
        while True:
            loss = parts.stepper.step(list(itertools.islice(self._stream, self._process.train.gradient_accumulation)))
            self._is_saved = False
            meter.add(loss, parts.stepper.skipped, unusual_seconds=parts.stepper.passes.take_setup_seconds())
            parts.saver.check()
            pause = bool(parts.evaluator.due()) or parts.previewer.due(self._step)
            save_due = self._saves.due(self._step, meter.seconds_per_step, before_pause=pause)
            save_due, stopped = parts.group.any(save_due, self._stop.is_set())
            if save_due or pause or stopped:
                meter.read()
                return save_due

    def _evaluate(self) -> None:
        history, started = self._parts.history, time.monotonic()
        if self._parts.evaluator.due():
            before = len(history.evaluations)
            self._parts.evaluator.evaluate(self._stopping)
            self._is_saved &= len(history.evaluations) == before
            self._saves.evaluation_seconds = max(self._saves.evaluation_seconds, time.monotonic() - started)

    def _save(self) -> None:
        # Weights that give nothing but NaN must not push the last good save out.
        is_broken = self._parts.meter.bad_losses_in_a_row > 1 and not self._has_ended()
        if not (self._is_saved or is_broken):
            self._parts.saver.save(self._parts.history)
            self._saves.note()
            self._is_saved = True

    def _preview(self) -> None:
        stepper = self._parts.stepper
        if self._has_ended():  # a preview could still fail hard
            self._save()
            self._parts.saver.wait()
        if not self._stopping():
            self._reporter.phase("previews")
            started, stopping = time.monotonic(), self._stopping if stepper.denoiser.plan.sharded else self._stop.is_set
            picked = max((best.step for best in self._parts.history.best().values()), default=self._step)
            if (
                picked < self._step
                and self._has_ended()
                and self._parts.group.from_first(lambda: self._parts.previewer.lacks(picked))
            ):
                with self._parts.picks.applied():
                    self._parts.previewer.draw(picked, stopping)
            with stepper.released_weights():
                self._parts.previewer.draw(self._step, stopping)
            self._saves.preview_seconds = time.monotonic() - started


class _SaveTimes:
    """Every `save_every` steps, and before `save_every_seconds` of work would be unsaved."""

    def __init__(self, job: TrainerJob, start: int) -> None:
        train, turns = job.process.train, expert_turns(job.model, job.process)
        self._options = job.process.save
        # Only once each expert has had an update is a checkpoint of its full size.
        full_size = math.ceil(turns.length * (len(turns.experts) - 1) / train.gradient_accumulation)
        self._early = (
            max(start + 1, full_size + train.gradient_accumulation_steps) if self._options.save_early else None
        )
        self.preview_seconds = self.evaluation_seconds = 0.0
        self.note()

    def note(self) -> None:
        self._last_time = time.monotonic()

    def due(self, step: int, seconds_per_step: float, *, before_pause: bool) -> bool:
        every = self._options.save_every
        pause = self.evaluation_seconds + (self.preview_seconds if before_pause else 0)
        next_chance = time.monotonic() + seconds_per_step + pause
        overdue = next_chance - self._last_time >= self._options.save_every_seconds
        return step == self._early or (every > 0 and step % every == 0) or overdue


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C only set a flag, so that no update is cut in half."""
    stop = threading.Event()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
