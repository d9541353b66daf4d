"""Building what the loop needs: the encoded data, the model, and the state to resume from."""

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
from lorapod.data.views import Prompt, View
from lorapod.formats import events
from lorapod.formats.checkpoint import Checkpoint, Fingerprint
from lorapod.formats.lora_file import pretrained_files
from lorapod.formats.metrics import TrainingHistory
from lorapod.models import Expert
from lorapod.planning import precompile
from lorapod.planning.job_plan import transformer_config
from lorapod.planning.planner import PlanResult
from lorapod.planning.shared_cache import compile_cache
from lorapod.run_state import scratch
from lorapod.weights.cache_dirs import in_use
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.data.encode import fill_cache
from lorapod_trainer.data.examples import Example, examples_of
from lorapod_trainer.families import Family, family_of
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.model.adapters.lora_reader import Matrices, read_adapter_file
from lorapod_trainer.model.denoiser import Denoiser
from lorapod_trainer.model.load import empty_transformer, load_transformers
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import checkpoint_state, loop
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.evaluate import Evaluator
from lorapod_trainer.train.forward_backward import ForwardBackward
from lorapod_trainer.train.loss_meter import LossMeter
from lorapod_trainer.train.previews import PlannedPreview, Previewer, plan_previews
from lorapod_trainer.train.saver import Saver
from lorapod_trainer.train.scorer import Scorer
from lorapod_trainer.train.skipped_steps import SkippedSteps
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    """What a job begins with, before any model is loaded."""

    device: torch.device
    group: ProcessGroup
    planned: PlanResult
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None  # only the first process may be able to read its file
    history: TrainingHistory


@contextlib.contextmanager
def build_parts(
    settings: Settings, job: TrainerJob, start: StartingPoint, reporter: Reporter
) -> Iterator[loop.LoopParts]:
    """Yield everything that the loop needs, ready for its next step."""
    plan = start.planned.plan
    dtype = devices.DTYPES[job.process.train.dtype]
    family = family_of(job.model)(job.model, job.weights, job.process.model.model_kwargs, start.device, dtype)
    compile_cache_path = compile_cache(settings, start.planned.workload, plan) if plan.compile else None
    try:
        with in_use(settings, job.weights.values()), scratch.encoder_cache(settings) as folder:
            cache = EncoderCache(folder, family, plan.qtype_te)
            yield _build(settings, job, start, family, cache, compile_cache_path, reporter)
    finally:
        log.info("Peak memory: %.2f GiB", devices.peak_memory(start.device) / 2**30)


def _build(
    settings: Settings,
    job: TrainerJob,
    start: StartingPoint,
    family: Family,
    cache: EncoderCache,
    compile_cache_path: Path | None,
    reporter: Reporter,
) -> loop.LoopParts:
    train = job.process.train
    plan = start.planned.plan
    group = start.group
    checkpoint = start.checkpoint
    devices.release_memory(family.device)  # an earlier plan, or an earlier job in this process, may have left some

    reporter.phase("encoding")
    # A resumed job needs its starting file again only for the layers that it keeps untrained.
    needs_file = group.from_first(lambda: checkpoint is None or checkpoint.state.get("keeps_layers", False))
    starting_layers = _read_pretrained(job, family, reporter) if needs_file else {}
    examples = examples_of(job, family)
    previews = plan_previews(job, family, reporter)
    captions = _captions_of(examples)
    prompts = itertools.chain(captions, *(preview.prompts for preview in previews))
    views = _views_of(examples, previews)
    precompile.make_room(job.precompile_folder, plan.estimated_peak_bytes["encoding"])
    group.together("encoding", lambda: fill_cache(family, cache, views, prompts, plan, group.ranks))

    reporter.phase("loading")
    precompile.make_room(job.precompile_folder, plan.peak_before_training)
    turns = expert_turns(job.model, job.process)
    saved_state = group.from_first(lambda: checkpoint_state.read(checkpoint)) if checkpoint else None

    def load_stepper() -> Stepper:
        experts = job.model.experts if previews else turns.experts  # a preview also needs those that are not trained
        denoiser = Denoiser(family, load_transformers(family, experts, plan), job.process, job.seed, plan)
        if plan.padded_text:
            denoiser.longest_text = cache.longest_text(captions)
        for expert in list(starting_layers):
            denoiser.adapters[expert].start_from(starting_layers.pop(expert), job.model.spec.lora_names)
        stepper = Stepper(ForwardBackward(denoiser, train, reporter, compile_cache_path), train, group)
        if saved_state:
            stepper.load_state(saved_state)
        return stepper

    stepper = group.together("loading", load_stepper)
    trainable = sum(parameter.numel() for parameter in stepper.denoiser.parameters())
    log.info("Training %s parameters on %d examples, on %s", f"{trainable:,}", len(examples), family.device)
    reporter.emit(events.Ready(trainable_parameters=trainable))

    batches = Batches(examples, cache, family, train, turns, job.seed, group.ranks)
    first_batch = stepper.steps_done * train.gradient_accumulation
    stepper.forward_backward.expect(functools.partial(batches.one_of_each_shape, first_batch), job.precompile_folder)
    history = start.history
    writes = group.is_first
    best_weights = BestWeights(stepper.denoiser, saved_state["picks"] if saved_state else {}, writes=writes)
    skips = SkippedSteps(stepper.forward_backward, plan.spare_attention, train.gradient_accumulation_steps, reporter)
    return loop.LoopParts(
        stepper=stepper,
        batches=batches,
        best_weights=best_weights,
        previewer=Previewer(job, previews, cache, stepper.denoiser, reporter, writes=writes),
        evaluator=Evaluator(job.process, examples, batches, stepper, group, history=history, reporter=reporter),
        scorer=Scorer(settings, job, history, stepper.steps_done, reporter),
        history=history,
        meter=LossMeter(job.process, history.losses, skips, reporter.emit),
        skips=skips,
        saver=Saver(job, start.fingerprint, stepper, best_weights, batches.sampler.per_epoch, reporter, writes=writes),
        group=group,
    )


def _captions_of(examples: list[Example]) -> list[Prompt]:
    """Return every prompt that training can use."""
    captions: list[Prompt] = []
    for example in examples:
        captions += [*example.prompts, *example.preserved]
        if example.dropped:
            captions.append(example.dropped)
    return captions


def _views_of(examples: list[Example], previews: list[PlannedPreview]) -> Iterator[View]:
    """Yield every view that training and the previews need."""
    for example in examples:
        yield example.target
        if example.mask:
            yield example.mask
        yield from example.controls
    for preview in previews:
        yield from preview.controls


def _read_pretrained(job: TrainerJob, family: Family, reporter: Reporter) -> dict[Expert, dict[str, Matrices]]:
    """Read the layers that each expert starts from, before any model is loaded."""
    layers = {}
    for expert, path in pretrained_files(job.model, job.process).items():
        transformer = empty_transformer(family, transformer_config(job.model, job.weights))
        file = read_adapter_file(path, job.model, expert, transformer)
        reporter.warn_all(file.warnings)
        layers[expert] = file.layers
    return layers
