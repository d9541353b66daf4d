"""Recognising a model's siblings: other weights that would load, but that it would train wrongly."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from lorapod.config.schema import ModelConfig
from lorapod.core.settings import absolute_path
from lorapod.models import Model
from lorapod.models.spec import Sibling

# Takes a path in a diffusers folder, and returns that file's keys, or None if they cannot be read.
ConfigReader = Callable[[str], Mapping[str, Any] | None]


def sibling_by_repo(model: Model, repo: str) -> Sibling | None:
    return next((sibling for sibling in model.siblings if repo.lower() in map(str.lower, sibling.repos)), None)


def sibling_by_name(model: Model, source: str) -> Sibling | None:
    """Return the sibling that the last part of a path, a link or a repo's name suggests."""
    name = PurePath(source.partition("?")[0]).name.lower()
    named = (sibling for sibling in model.siblings if sibling.name_pattern and re.search(sibling.name_pattern, name))
    return next(named, None)


def sibling_by_config(model: Model, read: ConfigReader) -> Sibling | None:
    """Return the first sibling whose values are all in its config file. A file that cannot be read proves nothing."""
    for sibling in model.siblings:
        if not sibling.values:  # only its repo tells it apart
            continue
        config = read(sibling.config_file)
        wanted = json.loads(json.dumps(dict(sibling.values)))  # a tuple is a list in the file
        if config is not None and all(config.get(key) == value for key, value in wanted.items()):
            return sibling
    return None


def refusal_text(model: Model, sibling: Sibling, weights: object) -> str:
    return f"{weights} holds the weights of {sibling.title}, which cannot be used as {model.key}. {sibling.fix}"


def folder_reader(root: Path | None, components: Mapping[str, Path]) -> ConfigReader:
    """Read the configs of a diffusers folder. `components` are the folders that stand in for its own."""

    def read(file: str) -> Mapping[str, Any] | None:
        component, _, name = file.partition("/")
        if component in components:
            return _read_json(components[component] / name)
        return _read_json(root / file) if root else None

    return read


def local_reader(base: ModelConfig) -> ConfigReader:
    """Read the configs in the folders on this machine that a `model` section names."""
    components = {name: absolute_path(path) for name, path in base.model_paths.items()}
    return folder_reader(absolute_path(base.name_or_path), components)


def _read_json(path: Path) -> Mapping[str, Any] | None:
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return None
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return config if isinstance(config, dict) else None
