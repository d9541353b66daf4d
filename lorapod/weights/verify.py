"""Checking that the weights that were found are those of the model that was asked for."""

import functools
from collections.abc import Mapping
from pathlib import Path

from lorapod.config.schema import ModelConfig
from lorapod.config.siblings import ConfigReader, folder_reader, local_reader, refusal_text, sibling_by_config
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.formats.diffusers_folder import is_whole, read_config
from lorapod.hub.configs import read_repo_config
from lorapod.models import MODELS, Model, stock_model
from lorapod.weights.resolve import is_repo


def check_local_configs(model: Model, base: ModelConfig) -> None:
    """Raise if a folder on this machine holds a sibling's weights. No other component need be here yet."""
    _refuse_sibling(model, local_reader(base), base.model_paths.get("transformer", base.name_or_path))


def check_hub_configs(model: Model, base: ModelConfig, token: str | None) -> None:
    """Raise if a caller's Hub repo holds a sibling's weights. Only its configs are fetched."""
    repo = base.name_or_path
    if is_repo(repo) and stock_model(repo) is None and "transformer" not in base.model_paths:
        read = functools.cache(lambda file: read_repo_config(repo, file, token))
        _refuse_sibling(model, read, repo)


def check_weights(model: Model, base: ModelConfig, paths: Mapping[str, Path]) -> list[str]:
    """Raise if the weights are a sibling's or of another architecture, and return warnings."""
    folder = paths["transformer"]
    # Beside a stock transformer there may be a bundle's or a cache's files, which say nothing about it.
    root = None if stock_model(base.name_or_path) == model else folder.parent
    _refuse_sibling(model, folder_reader(root, paths), folder)
    for expert in model.experts:
        _check_architecture(model, paths[expert.component])
    if len(model.experts) == 1 and (folder.parent / "transformer_2").is_dir():
        raise JobError(
            "weights", f"{folder.parent} holds two experts, but {model.key} has one. Choose the model wan22_14b."
        )
    own = absolute_path(base.name_or_path)
    warnings = [
        f"The {name} in {own} is incomplete, so {paths[name]} was used instead."
        for name in model.components
        if (own / name).is_dir() and not is_whole(model.spec.roles[name], own / name)
    ]
    # A fine-tune may be anything between two models that are not in each other's `siblings`, so these only warn.
    sibling = _matching_sibling(model, folder)
    if sibling:
        warnings.append(
            f"{folder.parent} looks like {sibling.key}, but this job trains it as {model.key}. "
            "Check that you chose the right model."
        )
    elif model.needs_training_adapter and not base.assistant_lora_path:
        warnings.append(
            f"Training {model.key} with no assistant_lora_path damages its ability to generate pictures in a few "
            "steps. Set assistant_lora_path to a training adapter."
        )
    return warnings


def _refuse_sibling(model: Model, read: ConfigReader, weights: object) -> None:
    sibling = sibling_by_config(model, read)
    if sibling:
        raise JobError("weights", refusal_text(model, sibling, weights))


def _check_architecture(model: Model, transformer: Path) -> None:
    config = read_config(transformer)
    for key, needed in {"_class_name": model.transformer_class, "in_channels": model.in_channels}.items():
        if config.get(key, needed) != needed:
            raise JobError(
                "weights",
                f"{transformer} has {key} {config[key]}, but {model.key} needs {needed}. Set model_path to weights "
                "of this model's architecture, or choose the model that matches these weights.",
            )


def _matching_sibling(model: Model, transformer: Path) -> Model | None:
    """Return another model of the same family that the weights' configs point to, if they do not point to this one."""
    index = folder_reader(transformer.parent, {})("model_index.json") or {}
    pipeline = index.get("_class_name")
    config = read_config(transformer)

    def is_identified(candidate: Model) -> bool:
        """Tell whether the config has the candidate's values. A model without any fits every config."""
        return bool(candidate.identifying_config) and candidate.identifying_config.items() <= config.items()

    for other in MODELS.values():
        if other.spec != model.spec:
            continue
        if pipeline == other.pipeline_class != model.pipeline_class:
            return other
        if other.arch == model.arch and is_identified(other) and not is_identified(model):
            return other
    return None
