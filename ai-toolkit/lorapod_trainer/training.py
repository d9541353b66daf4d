"""One job from start to end: device, weights, checkpoint, encoding, model, loop."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lorapod import events, scratch
from lorapod.checkpoint import Checkpoint
from lorapod.files import write_whole
from lorapod.fingerprint import Fingerprint
from lorapod.jobfile.checks import expert_turns
from lorapod.jobfile.text import dump_job
from lorapod.redact import Redactor
from lorapod.settings import Settings
from lorapod.weights.places import in_use
from lorapod_trainer import hardware, loop, resuming, state
from lorapod_trainer.batches import Batches
from lorapod_trainer.cache import EncoderCache
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.encoding import fill_cache
from lorapod_trainer.examples import examples_of
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.job import Job, obtain_weights
from lorapod_trainer.meter import Meter, first_and_last
from lorapod_trainer.optimizers import check_options
from lorapod_trainer.pretrained import load_pretrained
from lorapod_trainer.previews import Previewer, plan_shots
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.saving import Saver
from lorapod_trainer.step import Stepper

log = logging.getLogger(__name__)
_FROM_THE_WORKER: dict[str, Any] = {"fingerprint": True, "save": {"save_early"}, "datasets": {"__all__": {"manifest"}}}


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a job begins with, before any model is loaded."""

    device: torch.device
    weights: dict[str, Path]
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None


def run_job(settings: Settings, job: Job, reporter: Reporter) -> bool:
    """False if a signal stopped it early."""
    start = find_start(settings, job, reporter)
    if start.checkpoint and resuming.is_finished(job, start.checkpoint):
        log.info("%s is finished, with %d steps: raise steps to go on", job.outputs.name, start.checkpoint.step)
        first, last = first_and_last(state.losses_in(start.checkpoint))
        reporter.emit(events.Saved(step=start.checkpoint.step, final=True, first_loss=first, last_loss=last))
        return True
    with assembled(settings, job, start, reporter) as parts:
        resuming.clear_folder(job, start.checkpoint, reporter)
        redactor = Redactor()
        process = redactor.data(job.process.model_dump(exclude_unset=True, exclude=_FROM_THE_WORKER))
        write_whole(job.outputs.job_file, dump_job(job.outputs.name, process, redactor.data(job.meta)).encode())
        return loop.train(job, parts, reporter)


def find_start(settings: Settings, job: Job, reporter: Reporter) -> Start:
    device = hardware.open_device(job.device, hardware.DTYPES[job.process.train.dtype])
    for warning in check_options(job.process.train):
        reporter.warn(warning)
    weights = obtain_weights(settings, job)
    fingerprint = resuming.fingerprint_of(job, weights)
    if checkpoint := resuming.find_start(job, fingerprint, reporter):
        log.info("Going on from step %d", checkpoint.step)
        if checkpoint.step > (steps := job.process.train.steps):
            reporter.warn(f"steps is {steps}, but the job had reached step {checkpoint.step} already, and ends there.")
    reporter.emit(events.Resumed(step=checkpoint.step if checkpoint else 0))
    return Start(device=device, weights=weights, fingerprint=fingerprint, checkpoint=checkpoint)


@contextlib.contextmanager
def assembled(settings: Settings, job: Job, start: Start, reporter: Reporter) -> Iterator[loop.Parts]:
    """Everything that the loop needs, ready for its next step."""
    dtype = hardware.DTYPES[job.process.train.dtype]
    family = family_of(job.model)(job.model, start.weights, job.process.model.model_kwargs, start.device, dtype)
    try:
        with (
            hardware.naming_memory_errors(),
            in_use(settings, start.weights.values()),
            scratch.encoder_cache(settings) as folder,
        ):
            yield _load(job, start, family, EncoderCache(folder, family), reporter)
    finally:
        log.info("Peak memory: %.2f GiB", hardware.peak_memory(start.device) / 2**30)


def _load(job: Job, start: Start, family: Family, cache: EncoderCache, reporter: Reporter) -> loop.Parts:
    process = job.process
    hardware.release_memory(family.device)  # of an earlier job on the same command line

    reporter.phase("encoding")
    examples, shots = examples_of(job, family), plan_shots(job, family, reporter)
    views = itertools.chain(*((e.target, e.mask, *e.controls) for e in examples), *(shot.controls for shot in shots))
    prompts = itertools.chain(*((*e.prompts, e.dropped) for e in examples), *(shot.prompts for shot in shots))
    fill_cache(family, cache, filter(None, views), filter(None, prompts))

    reporter.phase("loading")
    turns = expert_turns(job.model, process)
    experts = job.model.experts if shots else turns.experts  # a preview passes through all of them
    denoiser = Denoiser(family, {expert: family.load_transformer(expert) for expert in experts}, process, job.seed)
    for warning in () if start.checkpoint else load_pretrained(job, denoiser):
        reporter.warn(warning)
    stepper = Stepper(denoiser, process.train)
    # For the LoRA's dropout; all else has generators of its own. Loading a model may draw from it.
    torch.manual_seed(job.seed)
    if start.checkpoint:
        state.restore(stepper, start.checkpoint)
    trainable = sum(parameter.numel() for parameter in denoiser.parameters())
    log.info("Training %s parameters on %d examples, on %s", f"{trainable:,}", len(examples), family.device)
    reporter.emit(events.Ready(trainable_parameters=trainable))

    batches = Batches(examples, cache, family, process.train, turns, job.seed)
    return loop.Parts(
        stepper=stepper,
        batches=batches,
        previewer=Previewer(job, shots, cache, denoiser, reporter),
        meter=Meter(process, state.losses_in(start.checkpoint), reporter.emit),
        saver=Saver(job, start.fingerprint, stepper, batches.per_epoch, reporter),
    )
