"""Which model a process block is for, and whether its settings suit that model."""

import dataclasses
import math
from collections.abc import Iterator

from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.config.supported_models import require_supported_section
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError, join_problems
from lorapod.models import DISTILLED, MODELS, RECOVERY, Expert, Model, stock_model


def model_of(process: ProcessConfig) -> Model:
    """Work out the model from a job file's `arch` and weights."""
    base = process.model
    require_supported_section(dict(base), "model", needs_arch=True)
    arch = base.arch or "flux"  # only is_flux can stand in for it
    candidates = [model for model in MODELS.values() if model.arch == arch]
    stock = stock_model(base.name_or_path)
    if stock is not None and stock in candidates:
        return stock
    # For other weights the variant only decides where missing encoders come from, and those are alike.
    hint = f"{base.name_or_path} {base.assistant_lora_path}".lower()
    return next((model for model in candidates if model.variant in hint), candidates[0])


def trained_experts(model: Model, process: ProcessConfig) -> list[Expert]:
    options = process.model.model_kwargs
    wanted = {None: True, "high_noise": options.train_high_noise, "low_noise": options.train_low_noise}
    return [expert for expert in model.experts if wanted[expert.name]]


@dataclasses.dataclass(frozen=True)
class ExpertTurns:
    """The order in which experts are trained: in turns of `length` micro-batches."""

    experts: list[Expert]
    length: int

    def at(self, micro_batch: int) -> Expert:
        return self.experts[micro_batch // self.length % len(self.experts)]


def expert_turns(model: Model, process: ProcessConfig) -> ExpertTurns:
    """Schedule the experts. Turns are shortened if the job would end before each expert has had a whole one."""
    experts = trained_experts(model, process)
    train = process.train
    micro_batches_each = train.steps * train.gradient_accumulation // len(experts)
    return ExpertTurns(experts, min(train.switch_boundary_every, micro_batches_each))


def check_fit(model: Model, process: ProcessConfig) -> list[str]:
    """Raise for settings that this model cannot train with, and return warnings."""
    problems = [
        *_weights_problems(model, process),
        *_dataset_problems(model, process),
        *_training_problems(model, process),
    ]
    if problems:
        raise JobError("invalid_request", join_problems(list(dict.fromkeys(problems))))
    return list(_schedule_warnings(model, process))


def is_stock(model: Model, base: ModelConfig) -> bool:
    """Return whether the job trains the stock transformer."""
    return stock_model(base.name_or_path) == model and "transformer" not in base.model_paths


def has_stock_weights(model: Model, base: ModelConfig) -> bool:
    """Return whether every component is the stock one."""
    return is_stock(model, base) and base.model_paths.keys() <= {DISTILLED} and not base.extras_name_or_path


def validation_every(process: ProcessConfig, experts: int) -> int:
    """Return the steps between two validations.

    Every expert must have an update in between. Otherwise it could not improve, or its LoRA would still be zero.
    """
    train = process.train
    requested = process.validation.every if process.validation else 0
    round_steps = 1
    if experts > 1:
        round_steps = math.ceil(experts * train.switch_boundary_every / train.gradient_accumulation)
    return max(requested, round_steps + train.gradient_accumulation_steps - 1)


def _weights_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    base = process.model
    stock = stock_model(base.name_or_path)
    if stock is not None and stock != model:
        yield (
            f"{base.name_or_path} holds the weights of {stock.key}, not {model.key}. Choose the model "
            f"{stock.key}, or give weights for {model.key}."
        )
    if model_of(process).arch != model.arch:
        yield f"model.arch does not match {model.key}. Remove model.arch, because the request's model sets it."
    if base.distilled_name_or_path and not model.distilled:
        yield f"model.distilled_name_or_path is set, but {model.key} has no distilled model to preview on. Remove it."
    elif stock_model(base.distilled_name_or_path or ""):
        yield f"{base.distilled_name_or_path} is not a distilled {model.key}. Remove model.distilled_name_or_path."
    unknown = base.model_paths.keys() - model.gigabytes.keys() - {RECOVERY}
    if unknown:
        components = ", ".join(model.components)
        yield f"model.model_paths.{min(unknown)} is not a part of {model.key}. Use one of {components}."


def _dataset_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    num_frames = param_name("num_frames")
    control_path = param_name("control_path")
    for dataset in process.datasets:
        controls = len(dataset.control_folders)
        if dataset.num_frames > 1 and model.kind != "video":
            yield f"{num_frames} is {dataset.num_frames}, but {model.key} trains on still images. Remove {num_frames}."
        if controls and not model.max_controls:
            yield f"{control_path} is set, but {model.key} takes no control images. Remove {control_path}."
        elif controls > model.max_controls:
            yield f"{control_path} lists {controls} folders, but {model.key} takes at most {model.max_controls}."
    subjects = [dataset for dataset in process.datasets if not dataset.is_reg]
    if not subjects:
        yield "Every dataset has is_reg, so there is no subject to learn. Add a dataset without is_reg."
    elif not any(dataset.network_weight for dataset in subjects):
        yield "network_weight is 0, so nothing would be learned. Remove network_weight."


def _training_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    if process.train.diff_output_preservation and not process.trigger_word:
        yield (
            "diff_output_preservation compares prompts with and without a trigger word, so set "
            f"{param_name('trigger_word')}."
        )
    if not trained_experts(model, process):
        yield "train_high_noise and train_low_noise are both false. Set at least one to true."
    elif expert_turns(model, process).length == 0:
        yield f"{param_name('steps')} is 1, but {model.key} trains two experts in turn. Use at least 2 steps."


def _schedule_warnings(model: Model, process: ProcessConfig) -> Iterator[str]:
    turns = expert_turns(model, process)
    if len(turns.experts) > 1 and turns.length < process.train.switch_boundary_every:
        yield f"switch_boundary_every was lowered to {turns.length} so that both experts are trained."
    every = validation_every(process, len(turns.experts))
    if process.validation and every > process.validation.every:
        yield f"validation.every was raised to {every}, so that the whole LoRA is updated between validations."
