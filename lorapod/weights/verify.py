"""Checking that the weights that were found are those of the model that was asked for."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lorapod.config.schema import ModelConfig
from lorapod.config.siblings import ConfigReader, folder_reader, local_reader, refusal_text, sibling_by_config
from lorapod.config.single_files import file_sources, local_file, noise_level_in
from lorapod.core import urls
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.hub_files import HubFile
from lorapod.core.settings import absolute_path
from lorapod.formats.diffusers_folder import is_whole, read_config
from lorapod.formats.model_file import transformer_config
from lorapod.models import MODELS, Model, stock_model
from lorapod.weights.resolve import Part, is_repo
from lorapod.weights.single_file import read_local_file, read_remote_files


def check_local_configs(model: Model, base: ModelConfig) -> None:
    """Raise if a folder on this machine holds another model's weights, or a file here does not fit the model.

    No other component need be here yet.
    """
    _check_local_files(model, base)
    _refuse_by_configs(model, local_reader(base), base.model_paths.get("transformer", base.name_or_path))


def fits_local_files(model: Model, base: ModelConfig) -> bool:
    """Tell whether the single files on this machine fit a model. It lets a job file's weights choose the model."""
    try:
        _check_local_files(model, base)
    except JobError:
        return False
    return True


def _check_local_files(model: Model, base: ModelConfig) -> None:
    for source in file_sources(model, base).values():
        path = local_file(source)
        if path and os.path.lexists(path):  # it may be on a worker's volume
            read_local_file(model, path)


def check_hub_configs(model: Model, base: ModelConfig, token: str | None) -> None:
    """Raise if a caller's Hub repo holds another model's weights. Only its configs are fetched."""
    repo = base.name_or_path
    if is_repo(repo) and stock_model(repo) is None and "transformer" not in base.model_paths:
        from lorapod.hub.configs import read_repo_config  # slow to import, and most jobs do not need it

        read = functools.cache(lambda file: read_repo_config(repo, file, token))
        _refuse_by_configs(model, read, repo)


def check_hub_files(model: Model, parts: Iterable[Part], token: str | None) -> None:
    """Raise if a transformer that is still to be downloaded as a Hub file does not fit. Only its header is fetched."""
    sources = {
        part.name: str(HubFile(source.repo, Path(source.folder, part.file).as_posix(), source.revision))
        for part in parts
        if part.role == "transformer" and part.file and not part.find()
        for source in part.origins[0].sources
    }
    read_remote_files(model, sources, hub_token=token, allow_private=False)


def check_weights(model: Model, base: ModelConfig, paths: Mapping[str, Path]) -> list[str]:
    """Raise if the weights are a sibling's or of another architecture, and return warnings."""
    folder = paths["transformer"]
    is_folder = folder.is_dir()
    # Beside a stock transformer or a single file there may be other models' files, which say nothing about it.
    root = folder.parent if is_folder and stock_model(base.name_or_path) != model else None
    _refuse_sibling(model, folder_reader(root, paths), folder)
    _check_experts(model, base, paths)
    if is_folder and len(model.experts) == 1 and (folder.parent / "transformer_2").is_dir():
        raise JobError(
            "weights", f"{folder.parent} holds two experts, but {model.key} has one. Choose the model wan22_14b."
        )
    own = absolute_path(base.name_or_path)
    warnings = [
        f"The {name} in {own} is incomplete, so {paths[name]} was used instead."
        for name in model.components
        if os.path.isdir(own / name) and not is_whole(model.spec.roles[name], own / name)  # noqa: PTH112 (never raises)
    ]
    if not is_folder:
        warnings += _file_warnings(model, base.name_or_path, folder)
    # A fine-tune may be anything between two models that are not in each other's `siblings`, so these only warn.
    sibling = _matching_sibling(model, folder) if is_folder else None
    if sibling:
        warnings.append(
            f"{folder.parent} looks like {sibling.key}, but is used as {model.key}. "
            "Check that you chose the right model."
        )
    return warnings


def _refuse_by_configs(model: Model, read: ConfigReader, weights: object) -> None:
    _refuse_sibling(model, read, weights)
    _check_architecture(model, read("transformer/config.json") or {}, weights)


def _refuse_sibling(model: Model, read: ConfigReader, weights: object) -> None:
    sibling = sibling_by_config(model, read)
    if sibling:
        raise JobError("weights", refusal_text(model, sibling, weights))


def _check_experts(model: Model, base: ModelConfig, paths: Mapping[str, Path]) -> None:
    sources = file_sources(model, base)
    transformers = [paths[expert.component] for expert in model.experts]
    for expert, path in zip(model.experts, transformers, strict=True):
        if path.is_dir():
            _check_architecture(model, read_config(path), path)
        else:
            read_local_file(model, path, sources.get(expert.component))
    if sources or base.low_noise_name_or_path:  # one plan serves all experts
        first, *others = (model.spec.architecture(transformer_config(model, path)) for path in transformers)
        if any(other != first for other in others):
            raise JobError("weights", "The two experts have different sizes. Give both from the same model.")


def _file_warnings(model: Model, source: str, path: Path) -> Iterator[str]:
    """Warn about what a header cannot prove."""
    name = f"The base model ({urls.label(source)})"
    sizes = read_local_file(model, path).sizes
    unproven = [key for key in model.spec.file_layout.switches if model.stock_config.get(key) and key not in sizes]
    if unproven:
        yield f"{name} has no marker for {unproven[0]}, but is used with it. Check that it comes from {model.title}."
    has_pairs = any(other.spec == model.spec and len(other.experts) > 1 for other in MODELS.values())
    if has_pairs and len(model.experts) == 1 and noise_level_in(source):
        yield f"{name} is named as one of two experts, but {model.key} has one. Check that you chose the right model."


def _check_architecture(model: Model, config: Mapping[str, object], weights: object) -> None:
    for key, needed in {"_class_name": model.transformer_class, "in_channels": model.in_channels}.items():
        if config.get(key, needed) != needed:
            raise JobError(
                "weights",
                f"{weights} has {key} {config[key]}, but {model.key} needs {needed}. Set {param_name('model_path')} "
                "to weights of this model's architecture, or choose the model that matches these weights.",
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
