"""The training loop. It names no model family."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod import events
from lorapod_trainer.batches import Batches
from lorapod_trainer.hardware import peak_memory
from lorapod_trainer.job import Job
from lorapod_trainer.meter import Meter
from lorapod_trainer.previews import Previewer
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.saving import save_loras
from lorapod_trainer.step import Stepper


@dataclass(frozen=True, kw_only=True)
class Parts:
    stepper: Stepper
    batches: Batches
    previewer: Previewer


def train(job: Job, parts: Parts, reporter: Reporter) -> bool:
    """False if a signal stopped it early, in which case the steps so far are saved."""
    stepper, batches, previewer = parts.stepper, parts.batches, parts.previewer
    steps, micro_batches = job.process.train.steps, job.process.train.gradient_accumulation
    save_every = job.process.save.save_every
    meter = Meter(job.process, reporter.emit)

    def save(step: int) -> None:
        reporter.phase("saving")
        epoch = step * micro_batches // batches.per_epoch
        with stepper.released_weights():
            save_loras(job, stepper.denoiser, step=step, epoch=epoch, final=step == steps)
        first, last = meter.first_and_last()
        peak = peak_memory(stepper.denoiser.family.device)
        reporter.emit(
            events.Saved(step=step, final=step == steps, first_loss=first, last_loss=last, peak_memory_bytes=peak)
        )

    def preview(step: int) -> None:
        if previewer.due(step) and not stop.is_set():
            reporter.phase("previews")
            with stepper.released_weights():
                previewer.draw(step, stop.is_set)

    with _stop_requests() as stop, contextlib.closing(batches.stream()) as stream:
        preview(0)
        step = saved = 0
        while step < steps and not stop.is_set():
            reporter.phase("training")
            meter.restart_clock()
            while True:
                meter.add(stepper.step(list(itertools.islice(stream, micro_batches))))
                step += 1
                save_due = step == steps or (save_every > 0 and step % save_every == 0)
                if save_due or previewer.due(step) or stop.is_set():
                    break
            meter.read()
            if save_due:  # before the previews, which could still fail hard
                save(saved := step)
            preview(step)
        if saved < step:
            save(step)
    return step == steps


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
