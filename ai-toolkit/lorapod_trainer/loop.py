"""The training loop. It names no model family."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.jobfile.checks import expert_turns
from lorapod_trainer.batches import Batches
from lorapod_trainer.group import Group, NoRoomError
from lorapod_trainer.job import Job
from lorapod_trainer.meter import Meter
from lorapod_trainer.previews import Previewer
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.saving import Saver
from lorapod_trainer.step import Stepper


@dataclass(frozen=True, kw_only=True)
class Parts:
    stepper: Stepper
    batches: Batches
    previewer: Previewer
    meter: Meter
    saver: Saver
    group: Group


def train(job: Job, parts: Parts, reporter: Reporter) -> bool:
    """False if a signal stopped it early, in which case the steps so far are saved, as they are at NoRoomError."""
    stepper, previewer, meter, saver = parts.stepper, parts.previewer, parts.meter, parts.saver
    steps, micro_batches = job.process.train.steps, job.process.train.gradient_accumulation
    step, group = stepper.steps_done, parts.group
    saves = _SaveTimes(job, step)

    def save() -> None:
        saver.save(meter.losses)
        saves.note(step)

    def stopping() -> bool:
        """Processes hear of a stop at different moments, and must act on it at the same one."""
        return group.any(stop.is_set())[0]

    def preview() -> None:
        if not stopping():
            reporter.phase("previews")
            started = time.monotonic()
            with stepper.released_weights():
                previewer.draw(step, stopping if stepper.denoiser.plan.sharded else stop.is_set)
            saves.preview_seconds = time.monotonic() - started

    with (
        _stop_requests() as stop,
        contextlib.closing(parts.batches.stream(step * micro_batches)) as stream,
        contextlib.closing(saver),
    ):
        if step:  # the last run may have died between its checkpoint and its LoRAs
            saver.save(meter.losses, with_checkpoint=False)
        if group.from_first(lambda: previewer.due_at_start(step)):
            preview()
        no_room = False
        try:
            while step < steps and not stopping():
                reporter.phase("training")
                meter.restart_clock()
                while True:
                    loss = stepper.step(list(itertools.islice(stream, micro_batches)))
                    meter.add(loss, unusual_seconds=stepper.passes.take_setup_seconds())
                    step += 1
                    saver.check()
                    preview_due = previewer.due(step)
                    save_due = saves.due(step, meter.seconds_per_step, before_preview=preview_due)
                    save_due, stopped = group.any(save_due, stop.is_set())
                    if save_due or preview_due or stopped:
                        break
                meter.read()
                if save_due:
                    save()
                if preview_due:
                    if step == steps:  # a preview could still fail hard
                        saver.wait()
                    preview()
        except NoRoomError:
            no_room = True
            meter.read()
        if saves.last_step < step:
            save()
        reporter.phase("saving")
        saver.wait()
        if no_room and not stopping():
            raise NoRoomError("training")
    return step >= steps


class _SaveTimes:
    """Every `save_every` steps, at the end, and before `save_every_seconds` of work would be unsaved."""

    def __init__(self, job: Job, start: int) -> None:
        train, turns = job.process.train, expert_turns(job.model, job.process)
        self._options, self._steps = job.process.save, train.steps
        # Only once each expert has had an update is a checkpoint of its full size.
        full_size = math.ceil(turns.length * (len(turns.experts) - 1) / train.gradient_accumulation)
        self._early = (
            max(start + 1, full_size + train.gradient_accumulation_steps) if self._options.save_early else None
        )
        self.preview_seconds = 0.0
        self.note(start)

    def note(self, step: int) -> None:
        self.last_step, self._last_time = step, time.monotonic()

    def due(self, step: int, seconds_per_step: float, *, before_preview: bool) -> bool:
        every = self._options.save_every
        next_chance = time.monotonic() + seconds_per_step + (self.preview_seconds if before_preview else 0)
        overdue = next_chance - self._last_time >= self._options.save_every_seconds
        return step in (self._steps, self._early) or (every > 0 and step % every == 0) or overdue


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
