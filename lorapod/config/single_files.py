"""Which of a job's transformers are given as single files, and where those are."""

import os
import re
from pathlib import Path

from lorapod.config.expert_names import noise_level_named, partner_name
from lorapod.config.schema import ModelConfig
from lorapod.core import urls
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.hub_files import WEIGHT_SUFFIXES, hub_file_of
from lorapod.core.settings import absolute_path
from lorapod.models import Model


def is_single_file(source: str) -> bool:
    """Tell a file or a link from a diffusers folder or a Hub repo."""
    if urls.is_link(source):
        return True
    path = absolute_path(source)
    if os.path.lexists(path):
        return os.path.isfile(path)  # noqa: PTH113 (never raises)
    return source.lower().endswith(WEIGHT_SUFFIXES)


def local_file(source: str) -> Path | None:
    """Return the path that a single file's source names, or None for a link or a Hub file."""
    if urls.is_link(source) or hub_file_of(source):
        return None
    return absolute_path(source)


def transformer_sources(model: Model, base: ModelConfig) -> dict[str, str]:
    """Return the folder, repo or file that holds each expert, by component.

    If only one file of a Wan 2.2 pair is given, the other is found by its name. The stock one never stands in for it.
    """
    components = [expert.component for expert in model.experts]
    sources = dict.fromkeys(components, base.name_or_path)
    is_left_open = any(component not in base.model_paths for component in components)
    if len(components) == 2 and is_left_open:
        high, low = components
        if base.low_noise_name_or_path or low in base.model_paths:
            sources[low] = base.low_noise_name_or_path or base.model_paths[low]
            _check_order(sources[high], sources[low])
        elif is_single_file(base.name_or_path):
            sources[high], sources[low] = _pair_of(model, base.name_or_path)
    return sources | {name: path for name, path in base.model_paths.items() if name in components}


def file_sources(model: Model, base: ModelConfig) -> dict[str, str]:
    """Return those of `transformer_sources` that are single files."""
    return {name: source for name, source in transformer_sources(model, base).items() if is_single_file(source)}


def noise_level_in(source: str) -> str | None:
    """Return "high" or "low" if a file's name has one of these words."""
    _, name = _split_name(source)
    return noise_level_named(name)


def _split_name(source: str) -> tuple[str, str]:
    """Split off the part that may say which expert a file holds. In a repo, each may have a folder of its own."""
    hub_file = hub_file_of(source)
    if hub_file:
        return source.removesuffix(hub_file.path), hub_file.path
    if not is_single_file(source) or (urls.is_link(source) and "?" in source):  # a signature is for one name
        return source, ""
    name = re.split(r"[/\\]", source)[-1]
    return source.removesuffix(name), name


def _pair_of(model: Model, source: str) -> tuple[str, str]:
    level = noise_level_in(source)
    if level is None:
        raise JobError(
            "invalid_request",
            f"{model.key} has two experts, but {urls.label(source)} is one file. Give the high-noise file as "
            f"{param_name('model_path')} and the low-noise file as {param_name('low_noise_model_path')}, which in a "
            "job file is model.low_noise_name_or_path. If one file serves for both, give it twice.",
        )
    folder, name = _split_name(source)
    other = folder + partner_name(name)
    return (source, other) if level == "high" else (other, source)


def _check_order(high: str, low: str) -> None:
    if (noise_level_in(high), noise_level_in(low)) == ("low", "high"):
        raise JobError(
            "invalid_request",
            f"{urls.label(high)} is named as a low-noise expert, and {urls.label(low)} as a high-noise one. Swap "
            f"{param_name('model_path')} and {param_name('low_noise_model_path')}.",
        )
