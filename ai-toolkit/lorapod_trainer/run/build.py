"""Putting together what the loop needs: the encoded data, the model and the state to go on from."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lorapod.config.checks import expert_turns
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.formats.checkpoint import Checkpoint, Fingerprint
from lorapod.formats.metrics import TrainingHistory
from lorapod.planning import precompile
from lorapod.planning.planner import PlanResult
from lorapod.planning.shared_cache import compile_cache
from lorapod.run_state import scratch
from lorapod.weights.cache_dirs import in_use
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.data.encode import fill_cache
from lorapod_trainer.data.examples import examples_of
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters.load import load_pretrained
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.load import load_transformers
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import checkpoint_state, loop
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.evaluate import Evaluator
from lorapod_trainer.train.forward_backward import ForwardBackward
from lorapod_trainer.train.loss_meter import LossMeter
from lorapod_trainer.train.previews import Previewer, plan_shots
from lorapod_trainer.train.saver import Saver
from lorapod_trainer.train.skipped_steps import SkippedSteps
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a job begins with, before any model is loaded."""

    device: torch.device
    group: ProcessGroup
    fit: PlanResult
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None  # its file may be on the first process's disk alone
    history: TrainingHistory


@contextlib.contextmanager
def assembled(settings: Settings, job: TrainerJob, start: Start, reporter: Reporter) -> Iterator[loop.Parts]:
    """Everything that the loop needs, ready for its next step."""
    dtype, plan = devices.DTYPES[job.process.train.dtype], start.fit.plan
    family = family_of(job.model)(job.model, job.weights, job.process.model.model_kwargs, start.device, dtype)
    compiled = compile_cache(settings, start.fit.workload, plan) if plan.compile else None
    try:
        with in_use(settings, job.weights.values()), scratch.encoder_cache(settings) as folder:
            yield _load(job, start, family, EncoderCache(folder, family, plan.qtype_te), compiled, reporter)
    finally:
        log.info("Peak memory: %.2f GiB", devices.peak_memory(start.device) / 2**30)


def _load(
    job: TrainerJob, start: Start, family: Family, cache: EncoderCache, compiled: Path | None, reporter: Reporter
) -> loop.Parts:
    process, plan, group, checkpoint = job.process, start.fit.plan, start.group, start.checkpoint
    devices.release_memory(family.device)  # of an earlier plan, or an earlier job on the same command line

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
    saved = group.from_first(lambda: checkpoint_state.read(checkpoint)) if checkpoint else None

    def load() -> Stepper:
        transformers = load_transformers(family, job.model.experts if shots else turns.experts, plan)
        denoiser = Denoiser(family, transformers, process, job.seed, plan)
        if plan.padded_text:
            denoiser.longest_text = cache.longest_text(captions)
        for warning in () if checkpoint else load_pretrained(job, denoiser):
            reporter.warn(warning)
        stepper = Stepper(ForwardBackward(denoiser, process.train, reporter, compiled), process.train, group)
        if saved:
            stepper.load_state(saved)
        return stepper

    stepper = group.together("loading", load)
    trainable = sum(parameter.numel() for parameter in stepper.denoiser.parameters())
    log.info("Training %s parameters on %d examples, on %s", f"{trainable:,}", len(examples), family.device)
    reporter.emit(events.Ready(trainable_parameters=trainable))

    batches = Batches(examples, cache, family, process.train, turns, job.seed, group.ranks)
    history, picks = (
        start.history,
        BestWeights(stepper.denoiser, saved["picks"] if saved else {}, writes=group.is_first),
    )
    first_batch = stepper.steps_done * process.train.gradient_accumulation
    stepper.passes.expect(functools.partial(batches.one_of_each_shape, first_batch), job.precompile_folder)
    skips = SkippedSteps(stepper.passes, plan.spare_attention, process.train.gradient_accumulation_steps, reporter)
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
        meter=LossMeter(process, history.losses, skips, reporter.emit),
        skips=skips,
        saver=Saver(job, start.fingerprint, stepper, picks, per_epoch, reporter, writes=group.is_first),
        group=group,
    )
