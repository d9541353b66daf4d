"""Putting together what the loop needs: the encoded data, the model and the state to go on from."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lorapod import events, scratch
from lorapod.checkpoint import Checkpoint
from lorapod.curves import History
from lorapod.fingerprint import Fingerprint
from lorapod.jobfile.checks import expert_turns
from lorapod.planning.planner import Fit
from lorapod.process import precompile
from lorapod.settings import Settings
from lorapod.shelf import compile_cache
from lorapod.weights.places import in_use
from lorapod_trainer import hardware, loop, state
from lorapod_trainer.batches import Batches
from lorapod_trainer.cache import EncoderCache
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.encoding import fill_cache
from lorapod_trainer.evaluating import Evaluator
from lorapod_trainer.examples import examples_of
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.group import Group
from lorapod_trainer.job import Job
from lorapod_trainer.loading import load_transformers
from lorapod_trainer.meter import Meter
from lorapod_trainer.passes import Passes
from lorapod_trainer.picking import Picks
from lorapod_trainer.pretrained import load_pretrained
from lorapod_trainer.previews import Previewer, plan_shots
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.saving import Saver
from lorapod_trainer.skips import Skips
from lorapod_trainer.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a job begins with, before any model is loaded."""

    device: torch.device
    group: Group
    fit: Fit
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None  # its file may be on the first process's disk alone
    history: History


@contextlib.contextmanager
def assembled(settings: Settings, job: Job, start: Start, reporter: Reporter) -> Iterator[loop.Parts]:
    """Everything that the loop needs, ready for its next step."""
    dtype, plan = hardware.DTYPES[job.process.train.dtype], start.fit.plan
    family = family_of(job.model)(job.model, job.weights, job.process.model.model_kwargs, start.device, dtype)
    compiled = compile_cache(settings, start.fit.workload, plan) if plan.compile else None
    try:
        with in_use(settings, job.weights.values()), scratch.encoder_cache(settings) as folder:
            yield _load(job, start, family, EncoderCache(folder, family, plan.qtype_te), compiled, reporter)
    finally:
        log.info("Peak memory: %.2f GiB", hardware.peak_memory(start.device) / 2**30)


def _load(
    job: Job, start: Start, family: Family, cache: EncoderCache, compiled: Path | None, reporter: Reporter
) -> loop.Parts:
    process, plan, group, checkpoint = job.process, start.fit.plan, start.group, start.checkpoint
    hardware.release_memory(family.device)  # of an earlier plan, or an earlier job on the same command line

    reporter.phase("encoding")
    examples, shots = examples_of(job, family), plan_shots(job, family, reporter)
    views = itertools.chain(*((e.target, e.mask, *e.controls) for e in examples), *(shot.controls for shot in shots))
    captions = [prompt for each in examples for prompt in (*each.prompts, *each.preserved, each.dropped) if prompt]
    prompts = itertools.chain(captions, *(shot.prompts for shot in shots))
    precompile.make_room(job.precompile_folder, plan.estimated_peak_bytes["encoding"])
    group.together("encoding", lambda: fill_cache(family, cache, filter(None, views), prompts, plan, group.ranks))

    reporter.phase("loading")
    precompile.make_room(job.precompile_folder, plan.peak_before_training)
    turns = expert_turns(job.model, process)
    saved = group.from_first(lambda: state.read(checkpoint)) if checkpoint else None

    def load() -> Stepper:
        transformers = load_transformers(family, job.model.experts if shots else turns.experts, plan)
        denoiser = Denoiser(family, transformers, process, job.seed, plan)
        if plan.padded_text:
            denoiser.longest_text = cache.longest_text(captions)
        for warning in () if checkpoint else load_pretrained(job, denoiser):
            reporter.warn(warning)
        stepper = Stepper(Passes(denoiser, process.train, reporter, compiled), process.train, group)
        if saved:
            stepper.load_state(saved)
        return stepper

    stepper = group.together("loading", load)
    trainable = sum(parameter.numel() for parameter in stepper.denoiser.parameters())
    log.info("Training %s parameters on %d examples, on %s", f"{trainable:,}", len(examples), family.device)
    reporter.emit(events.Ready(trainable_parameters=trainable))

    batches = Batches(examples, cache, family, process.train, turns, job.seed, group.ranks)
    history, picks = start.history, Picks(stepper.denoiser, saved["picks"] if saved else {}, writes=group.is_first)
    first_batch = stepper.steps_done * process.train.gradient_accumulation
    stepper.passes.expect(functools.partial(batches.one_of_each_shape, first_batch), job.precompile_folder)
    skips = Skips(stepper.passes, plan.spare_attention, process.train.gradient_accumulation_steps, reporter)
    per_epoch = batches.ordering.per_epoch
    return loop.Parts(
        stepper=stepper,
        batches=batches,
        picks=picks,
        previewer=Previewer(job, shots, cache, stepper.denoiser, reporter, writes=group.is_first),
        evaluator=Evaluator(
            process, examples, batches, stepper, group, history=history, picks=picks, reporter=reporter
        ),
        history=history,
        meter=Meter(process, history.losses, skips, reporter.emit),
        skips=skips,
        saver=Saver(job, start.fingerprint, stepper, picks, per_epoch, reporter, writes=group.is_first),
        group=group,
    )
