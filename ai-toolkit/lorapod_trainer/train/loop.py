"""The training loop. It knows no model family and no kind of adapter."""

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
from lorapod.formats.scores import best_of
from lorapod_trainer.batch import Batch
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.runtime.distributed import DeviceFullError, ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.evaluate import Evaluator
from lorapod_trainer.train.loss_meter import LossMeter
from lorapod_trainer.train.previews import Previewer
from lorapod_trainer.train.saver import Saver
from lorapod_trainer.train.scorer import Scorer
from lorapod_trainer.train.skipped_steps import SkippedSteps
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoopParts:
    """Everything that the loop works with. `run.build` puts it together."""

    stepper: Stepper
    batches: Batches
    previewer: Previewer
    evaluator: Evaluator
    scorer: Scorer
    history: TrainingHistory
    best_weights: BestWeights
    meter: LossMeter
    skips: SkippedSteps
    saver: Saver
    group: ProcessGroup


def train(job: TrainerJob, parts: LoopParts, reporter: Reporter) -> bool:
    """Train to the job's end. Return False if a signal stopped it early.

    The steps so far are saved after a signal, and also before DeviceFullError is raised.
    """
    first_batch = parts.stepper.steps_done * job.process.train.gradient_accumulation
    with (
        _stop_requests() as stop,
        contextlib.closing(parts.batches.stream(first_batch)) as stream,
        contextlib.closing(parts.saver),
    ):
        try:
            return _Loop(job, parts, reporter, stop, stream).run()
        finally:
            parts.skips.warn()


class _Loop:
    def __init__(
        self, job: TrainerJob, parts: LoopParts, reporter: Reporter, stop: threading.Event, stream: Iterator[Batch]
    ) -> None:
        self._process = job.process
        self._parts = parts
        self._reporter = reporter
        self._stop = stop
        self._stream = stream
        self._save_schedule = _SaveSchedule(job, self._step)
        self._is_saved = True

    def run(self) -> bool:
        parts = self._parts
        if self._step > 0:  # the last run may have died between writing its checkpoint and its LoRAs
            parts.saver.save(parts.history, with_checkpoint=False)
        is_out_of_memory = False
        try:
            self._before_first_step()
            while not (self._has_ended() or self._should_stop()):
                self._train_until_pause()
        except DeviceFullError:
            is_out_of_memory = True
            parts.meter.read()
        if is_out_of_memory:
            self._save()
        else:
            self._save_for_the_last_time()
        self._reporter.phase("saving")
        parts.saver.wait()
        if is_out_of_memory and not self._should_stop():
            raise DeviceFullError("training")
        self._report_validation()
        return self._has_ended()

    @property
    def _step(self) -> int:
        return self._parts.stepper.steps_done

    def _has_ended(self) -> bool:
        return self._parts.history.has_ended(self._step, self._process, len(self._parts.stepper.denoiser.adapters))

    def _should_stop(self) -> bool:
        """Return whether any process got a stop signal. They get signals at different times, but must stop together."""
        return self._parts.group.any(self._stop.is_set())[0]

    def _before_first_step(self) -> None:
        parts = self._parts
        if not parts.evaluator.can_wait():
            self._evaluate()
        if self._step == 0:
            self._is_saved = True  # nothing has been learned, so there is nothing to save
        if parts.group.from_first(self._starts_with_previews):
            self._preview()

    def _starts_with_previews(self) -> bool:
        """A step's checkpoint is written before its scores, so a job that resumes from it repeats its previews."""
        parts = self._parts
        is_last = self._has_ended()
        if parts.previewer.due_at_start(self._step, is_last=is_last):
            return True
        was_last = not parts.previewer.is_missing(self._step)  # a job that is trained further has its final previews
        is_previewed = was_last or parts.previewer.is_due(self._step, is_last=is_last)
        return is_previewed and parts.scorer.is_due(self._step) and parts.scorer.has_encoder()

    def _train_until_pause(self) -> None:
        """Take steps until something else is due. Then evaluate, save and preview, each if it is due."""
        parts = self._parts
        train = self._process.train
        parts.previewer.restore_weights()  # no step may run on the weights that previews were generated on
        is_save_due = self._take_steps()
        updates = math.ceil(self._step / train.gradient_accumulation_steps)
        if self._step == train.steps and parts.skips.count == updates:
            raise parts.skips.diverged()
        self._evaluate()
        # Training could not go on if its frozen weights, once overwritten, could not be read again.
        will_overwrite = parts.previewer.overwrites_weights and parts.previewer.is_due(self._step)
        is_full_save = is_save_due or will_overwrite or self._has_ended()
        if is_full_save:
            self._save()
        if not parts.previewer.is_due(self._step, is_last=self._has_ended()):
            return
        if any(parts.group.any(self._is_broken(), self._stop.is_set())):
            return
        if not is_full_save:  # every previewed step has its LoRA, so that a user can take the one that looks best
            parts.saver.save(parts.history, with_checkpoint=False)
        self._preview()

    def _take_steps(self) -> bool:
        """Take steps until a save, an evaluation, a preview or a stop is due. Return whether a save is due."""
        parts = self._parts
        stepper = parts.stepper
        meter = parts.meter
        self._reporter.phase("training")
        meter.restart_clock()
        while True:
            loss = stepper.step(list(itertools.islice(self._stream, self._process.train.gradient_accumulation)))
            self._is_saved = False
            meter.add(loss, stepper.skipped, setup_seconds=stepper.forward_backward.take_setup_seconds())
            parts.saver.check()
            is_pause_due = bool(parts.evaluator.due_evaluations()) or parts.previewer.is_due(self._step)
            is_save_due = self._save_schedule.is_due(self._step, meter.seconds_per_step, before_pause=is_pause_due)
            is_save_due, is_stopped = parts.group.any(is_save_due, self._stop.is_set())
            if is_save_due or is_pause_due or is_stopped:
                meter.read()
                return is_save_due

    def _evaluate(self) -> None:
        parts = self._parts
        if not parts.evaluator.due_evaluations():
            return
        started = time.monotonic()
        count_before = len(parts.history.evaluations)
        parts.evaluator.evaluate(self._should_stop)
        if len(parts.history.evaluations) != count_before:
            self._is_saved = False
        schedule = self._save_schedule
        schedule.evaluation_seconds = max(schedule.evaluation_seconds, time.monotonic() - started)

    def _is_broken(self) -> bool:
        """Tell whether the weights give nothing but NaN. They must then not replace the last good save."""
        return self._parts.meter.bad_losses_in_a_row > 1 and not self._has_ended()

    def _save(self, *, is_last: bool = False) -> None:
        if self._is_saved or self._is_broken():
            return
        self._parts.saver.save(self._parts.history, is_last=is_last)
        self._save_schedule.record_save()
        self._is_saved = True

    def _save_for_the_last_time(self) -> None:
        """Save what is unsaved. If that is only another choice of the best checkpoint, report the save again."""
        parts = self._parts
        self._save(is_last=True)
        named = parts.saver.best_steps
        if named and named != parts.history.best_steps(self._step, is_last=True) and not self._is_broken():
            parts.saver.save(parts.history, with_checkpoint=False, is_last=True)

    def _preview(self) -> None:
        parts = self._parts
        if self._has_ended():  # write the result first, as a preview could still crash the process
            self._save()
            parts.saver.wait()
        if self._should_stop():
            return
        self._reporter.phase("previews")
        started = time.monotonic()
        # Without sharding only the first process generates, so it cannot ask the others.
        should_stop = self._should_stop if parts.stepper.denoiser.plan.sharded else self._stop.is_set
        with parts.stepper.released_weights():
            parts.previewer.generate(self._step, should_stop, is_last=self._has_ended())
        self._score()
        self._save_schedule.preview_seconds = time.monotonic() - started

    def _score(self) -> None:
        """Score this step's previews. With validation, keep its weights if it is the best save so far."""
        parts = self._parts
        history = parts.history
        if not parts.scorer.is_due(self._step) or self._should_stop():
            return
        new_scores = parts.group.from_first(lambda: parts.scorer.score(self._step, parts.previewer.base_pictures))
        if not new_scores:
            return
        scored = [parts.scorer.add(scores) for scores in new_scores]
        parts.saver.save_scores(history, scored)
        if not self._process.validation:
            return
        if best_of(history.scores) is history.scores[-1]:
            with parts.stepper.released_weights():
                parts.best_weights.keep()
        # A job file that is run again takes its choice from the final checkpoint. A worker has it in its result, and
        # would only upload gigabytes a second time.
        is_workers_job = bool(self._process.fingerprint)
        if self._has_ended() and not is_workers_job:
            self._is_saved = False

    def _report_validation(self) -> None:
        history = self._parts.history
        if history.has_stalled(self._step, self._process):
            log.info("Stopping at step %d, because the LoRA has begun to memorise its images", self._step)
        if not self._has_ended():
            return
        for expert_name in history.unimproved_experts():
            subject = f"The validation loss of the {expert_name} expert" if expert_name else "The validation loss"
            self._reporter.warn(
                f"{subject} never fell below its starting value. "
                "Lower learning_rate or validation.every, or add more images."
            )


class _SaveSchedule:
    """When to save: every `save_every` steps, and before more than `save_every_seconds` of work would be unsaved."""

    def __init__(self, job: TrainerJob, start_step: int) -> None:
        self._options = job.process.save
        self._early_step: int | None = None
        if self._options.save_early:
            self._early_step = max(start_step + 1, _first_full_size_step(job))
        self._last_save_time = time.monotonic()
        self.preview_seconds = 0.0
        self.evaluation_seconds = 0.0

    def record_save(self) -> None:
        self._last_save_time = time.monotonic()

    def is_due(self, step: int, seconds_per_step: float, *, before_pause: bool) -> bool:
        every = self._options.save_every
        pause_seconds = self.evaluation_seconds
        if before_pause:
            pause_seconds += self.preview_seconds
        next_chance = time.monotonic() + seconds_per_step + pause_seconds
        is_overdue = next_chance - self._last_save_time >= self._options.save_every_seconds
        return step == self._early_step or (every > 0 and step % every == 0) or is_overdue


def _first_full_size_step(job: TrainerJob) -> int:
    """Return the step by which each expert has had an update. Only then does a checkpoint have its full size."""
    train = job.process.train
    turns = expert_turns(job.model, job.process)
    batches_before_last_expert = turns.length * (len(turns.experts) - 1)
    return math.ceil(batches_before_last_expert / train.gradient_accumulation) + train.gradient_accumulation_steps


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Make SIGTERM and Ctrl-C only set a flag, so that no update is interrupted halfway."""
    stop = threading.Event()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
