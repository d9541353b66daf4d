"""One job from start to end: device, weights, encoding, model, loop."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

import torch

from lorapod import events, scratch
from lorapod.files import write_whole
from lorapod.jobfile.checks import expert_turns
from lorapod.jobfile.text import dump_job
from lorapod.redact import Redactor
from lorapod.settings import Settings
from lorapod.weights.places import in_use
from lorapod_trainer import hardware, loop
from lorapod_trainer.batches import Batches
from lorapod_trainer.cache import EncoderCache
from lorapod_trainer.denoiser import Denoiser
from lorapod_trainer.encoding import fill_cache
from lorapod_trainer.examples import examples_of
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.job import Job, obtain_weights
from lorapod_trainer.optimizers import check_options
from lorapod_trainer.previews import Previewer, plan_shots
from lorapod_trainer.reporter import Reporter
from lorapod_trainer.step import Stepper

log = logging.getLogger(__name__)


def run_job(settings: Settings, job: Job, reporter: Reporter) -> bool:
    """False if a signal stopped it early."""
    with assembled(settings, job, reporter) as parts:
        if aside := job.outputs.set_aside():
            reporter.warn(f"An unfinished run had this name: its files are now in {aside}; this one starts at step 0.")
        redactor = Redactor()
        process = redactor.data(
            job.process.model_dump(exclude_unset=True, exclude={"datasets": {"__all__": {"manifest"}}})
        )
        record = dump_job(job.outputs.name, process, redactor.data(job.meta))
        write_whole(job.outputs.folder / "config.yaml", record.encode())
        return loop.train(job, parts, reporter)


@contextlib.contextmanager
def assembled(settings: Settings, job: Job, reporter: Reporter) -> Iterator[loop.Parts]:
    """Everything that the loop needs, ready for the first step."""
    dtype = hardware.DTYPES[job.process.train.dtype]
    device = hardware.open_device(job.device, dtype)
    for warning in check_options(job.process.train):
        reporter.warn(warning)
    paths = obtain_weights(settings, job)
    family = family_of(job.model)(job.model, paths, job.process.model.model_kwargs, device, dtype)
    try:
        with (
            hardware.naming_memory_errors(),
            in_use(settings, paths.values()),
            scratch.encoder_cache(settings) as folder,
        ):
            yield _load(job, family, EncoderCache(folder, family), reporter)
    finally:
        log.info("Peak memory: %.2f GiB", hardware.peak_memory(device) / 2**30)


def _load(job: Job, family: Family, cache: EncoderCache, reporter: Reporter) -> loop.Parts:
    process = job.process
    torch.manual_seed(job.seed)  # for the LoRA's dropout; all else has generators of its own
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
    trainable = sum(parameter.numel() for parameter in denoiser.parameters())
    log.info("Training %s parameters on %d examples, on %s", f"{trainable:,}", len(examples), family.device)
    reporter.emit(events.Ready(trainable_parameters=trainable))

    return loop.Parts(
        stepper=Stepper(denoiser, process.train),
        batches=Batches(examples, cache, family, process.train, turns, job.seed),
        previewer=Previewer(job, shots, cache, denoiser, reporter),
    )
