"""Which model a process block is for, and whether its settings suit that model."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.config.siblings import local_reader, refusal_text, sibling_by_config, sibling_by_name, sibling_by_repo
from lorapod.config.single_files import transformer_sources
from lorapod.config.supported_models import model_of_variant, models_of_arch, require_supported_section
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError, join_problems
from lorapod.core.hub_files import hub_file_of
from lorapod.models import DISTILLED, RECOVERY, Expert, Model, stock_model
from lorapod.models.upstream import FINE_TUNE_VARIANTS


def model_of(process: ProcessConfig, fits: Callable[[Model, ModelConfig], bool] = lambda model, base: True) -> Model:
    """Choose among the models of the job file's `arch`, by the surest evidence that the file has.

    That is a stock repo, then the variant in `arch`, then the choice of the worker that wrote the file, and last what
    a fine-tune's config and path say. `fits` may rule models out, by the header of a single file.
    """
    base = process.model
    arch = _checked_arch(base)
    candidates = models_of_arch(arch)
    stock = stock_model(base.name_or_path)
    if stock is not None and stock in candidates:
        return stock
    workers_choice = next((model for model in candidates if model.key == process.fingerprint.get("model")), None)
    fitting = [model for model in candidates if fits(model, base)] or candidates
    return model_of_variant(arch) or workers_choice or _model_of_fine_tune(fitting, base)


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
    return [
        *_variant_warnings(model, process.model),
        *_distillation_warnings(model, process.model),
        *_expert_warnings(model, process.model),
        *_schedule_warnings(model, process),
    ]


def is_stock(model: Model, base: ModelConfig) -> bool:
    """Return whether the job trains the stock transformer."""
    is_replaced = "transformer" in base.model_paths or base.low_noise_name_or_path
    return stock_model(base.name_or_path) == model and not is_replaced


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


def _checked_arch(base: ModelConfig) -> str:
    require_supported_section(dict(base), "model", needs_arch=True)
    return base.arch or "flux"  # only is_flux can stand in for it


def _model_of_fine_tune(candidates: list[Model], base: ModelConfig) -> Model:
    """Rule out the models that would refuse the weights' config, and look for the others' variants in the paths."""
    read = local_reader(base)
    fitting = [model for model in candidates if sibling_by_config(model, read) is None] or candidates
    name = base.name_or_path.partition("?")[0]  # a link's signature may hold any word
    paths = f"{name} {base.assistant_lora_path}".lower()
    named_in_path = [model for model in fitting if _mentions(paths, model.variant)]
    named_as_arch = [model for model in fitting if model.key == model.arch]
    return (named_in_path or named_as_arch or fitting)[0]


def _mentions(text: str, variant: str) -> bool:
    if variant.isdecimal():  # a date such as 20251201 does not mean 2512
        return variant in re.findall(r"\d+", text)
    return variant in text


def _weights_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    base = process.model
    stock = stock_model(base.name_or_path)
    for source in filter(None, (base.name_or_path, base.low_noise_name_or_path)):
        yield from _repo_problems(model, source)
    if base.low_noise_name_or_path and len(model.experts) == 1:
        yield f"{param_name('low_noise_model_path')} is set, but {model.key} has only one transformer. Remove it."
    arch = _checked_arch(base)
    names_other_variant = stock is None and model_of_variant(arch) not in (None, model)
    if model not in models_of_arch(arch) or names_other_variant:
        yield f"model.arch does not match {model.key}. Remove model.arch, because the request's model sets it."
    if base.distilled_name_or_path and not model.distilled:
        yield f"model.distilled_name_or_path is set, but {model.key} has no distilled model to preview on. Remove it."
    elif stock_model(base.distilled_name_or_path or ""):
        yield f"{base.distilled_name_or_path} is not a distilled {model.key}. Remove model.distilled_name_or_path."
    unknown = base.model_paths.keys() - model.gigabytes.keys() - {RECOVERY}
    if unknown:
        components = ", ".join(model.components)
        yield f"model.model_paths.{min(unknown)} is not a part of {model.key}. Use one of {components}."


def _repo_problems(model: Model, source: str) -> Iterator[str]:
    """Refuse another model's repo, or a file in it."""
    file = hub_file_of(source)
    repo = file.repo if file else source
    stock = stock_model(repo)
    sibling = sibling_by_repo(model, repo)
    if sibling:
        yield refusal_text(model, sibling, source)
    elif stock is not None and stock != model:
        yield (
            f"{source} holds the weights of {stock.key}, not {model.key}. Choose the model "
            f"{stock.key}, or give weights for {model.key}."
        )


def _dataset_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    num_frames = param_name("num_frames")
    control_path = param_name("control_path")
    for dataset in process.datasets:
        controls = len(dataset.control_folders)
        if dataset.num_frames > 1 and model.kind != "video":
            yield f"{num_frames} is {dataset.num_frames}, but {model.key} trains on still images. Remove {num_frames}."
        if model.starts_from_picture and model.spec.latent.fit_frames(dataset.num_frames) == 1:
            yield (
                f"{num_frames} is {dataset.num_frames}, but {model.key} learns how a clip continues from its first "
                f"frame, and cannot train on still images. Give it clips, and set {num_frames} higher, such as to 33."
            )
        if controls and not model.max_controls:
            yield f"{control_path} is set, but {model.key} takes no control images. Remove {control_path}."
        elif controls > model.max_controls:
            yield f"{control_path} lists {controls} folders, but {model.key} takes at most {model.max_controls}."
    if any(dataset.is_reg and dataset.trigger_word for dataset in process.datasets):
        yield "A dataset with is_reg shows what a trigger word does not call up, so remove its trigger_word."
    subjects = [dataset for dataset in process.datasets if not dataset.is_reg]
    if not subjects:
        yield "Every dataset has is_reg, so there is no subject to learn. Add a dataset without is_reg."
    elif not any(dataset.network_weight for dataset in subjects):
        yield "network_weight is 0, so nothing would be learned. Remove network_weight."


def _training_problems(model: Model, process: ProcessConfig) -> Iterator[str]:
    if process.train.diff_output_preservation and not process.trigger_words:
        yield (
            "diff_output_preservation compares prompts with and without a trigger word, so set "
            f"{param_name('trigger_word')}."
        )
    if not trained_experts(model, process):
        yield "train_high_noise and train_low_noise are both false. Set at least one to true."
    elif expert_turns(model, process).length == 0:
        yield f"{param_name('steps')} is 1, but {model.key} trains two experts in turn. Use at least 2 steps."


def _variant_warnings(model: Model, base: ModelConfig) -> Iterator[str]:
    arch = _checked_arch(base)
    named = model_of_variant(arch)
    if named is not None and named != model:
        yield f"model.arch names {named.key}, but the weights are those of {model.key}, so that model is trained."
    elif arch.lower() in FINE_TUNE_VARIANTS:
        yield f"model.arch {arch} is trained as a fine-tune of {model.key}."


def _distillation_warnings(model: Model, base: ModelConfig) -> Iterator[str]:
    sibling = sibling_by_name(model, base.name_or_path)
    if sibling:
        yield (
            f"The base model is named like {sibling.title}, but this job trains it as {model.key}. Training would "
            "damage a distilled model. Check that you chose the right model."
        )
    if model.needs_training_adapter and not base.assistant_lora_path:
        yield (
            f"Training {model.key} with no assistant_lora_path damages its ability to generate pictures in a few "
            "steps. Set assistant_lora_path to a training adapter."
        )


def _expert_warnings(model: Model, base: ModelConfig) -> Iterator[str]:
    sources = transformer_sources(model, base)
    stock = [expert for expert in model.experts if stock_model(sources[expert.component]) == model]
    if 0 < len(stock) < len(model.experts):
        yield f"The {stock[0].name} expert is the stock one, and only the other expert has your own weights."


def _schedule_warnings(model: Model, process: ProcessConfig) -> Iterator[str]:
    turns = expert_turns(model, process)
    if len(turns.experts) > 1 and turns.length < process.train.switch_boundary_every:
        yield f"The number of batches in each expert's turn was lowered to {turns.length}, so that both are trained."
    every = validation_every(process, len(turns.experts))
    if process.validation and every > process.validation.every:
        yield f"validation.every was raised to {every}, so that the whole LoRA is updated between validations."
