"""The request that a command line describes: its request file, with the flags applied on top."""

import dataclasses
from typing import Any

import yaml

from lorapod.cli.dataset_flags import DATASET_FLAGS, dataset_params
from lorapod.cli.flags import RequestFlags
from lorapod.cli.metadata_flag import parse_metadata
from lorapod.client.arguments import read_arguments
from lorapod.config.job_file import parse_yaml
from lorapod.core.errors import JobError
from lorapod.core.typed_values import is_text_key
from lorapod.core.validation import format_value

_Path = tuple[str, ...]  # the keys that lead to a value in a request

_TEXT_PARAMS = ("name", "trigger_word", "default_caption")  # --set keeps these as text, even if they look like YAML
_NOT_PARAMS = ("paths", "model", "use_wandb", "assignments", *DATASET_FLAGS)


def build_request(flags: RequestFlags) -> dict[str, Any]:
    request, arguments = read_arguments(flags.paths or [])
    if (flags.steps or "").startswith("+"):
        raise JobError(
            "invalid_request", "--steps is the total here. To add steps to a job, run `lorapod resume --steps +N`."
        )
    params = _params_from(flags) | dataset_params(flags, arguments, request)
    values: dict[_Path, Any] = {("params", name): value for name, value in params.items()}
    if flags.use_wandb:
        values["params", "config", "logging", "use_wandb"] = True
    if flags.model is not None:
        request["model"] = flags.model
    assignments = [_parse_assignment(assignment) for assignment in flags.assignments or []]
    _refuse_conflicts(assignments, values | {("params", "model"): flags.model})
    for path, value in [*values.items(), *assignments]:
        set_nested(request, list(path), value)
    return request


def set_nested(request: dict[str, Any], path: list[str], value: Any) -> None:
    """Set the value at a path of keys, creating the objects on the way."""
    parent = request
    for depth, key in enumerate(path[:-1], 1):
        if parent.get(key) is None:
            parent[key] = {}
        if not isinstance(parent[key], dict):
            parent_name = ".".join(path[:depth])
            raise JobError(
                "invalid_request",
                f"{'.'.join(path)} cannot be set, because {parent_name} is not an object of keys and values.",
            )
        parent = parent[key]
    parent[path[-1]] = value


def _params_from(flags: RequestFlags) -> dict[str, Any]:
    """Return the params whose own flags were given."""
    params = {
        name: value
        for name, value in dataclasses.asdict(flags).items()
        if name not in _NOT_PARAMS and value not in (None, False, [])
    }
    if "resolution" in params:
        params["resolution"] = params["resolution"].split(",")
    if flags.metadata is not None:
        params["metadata"] = parse_metadata(flags.metadata)
    return params


def _refuse_conflicts(assignments: list[tuple[_Path, Any]], flag_values: dict[_Path, Any]) -> None:
    """Raise if a --set would replace what an earlier one, or a flag, has set."""
    for index, (path, value) in enumerate(assignments):
        key = ".".join(path).removeprefix("params.")
        if any(earlier[: len(path)] == path for earlier, _ in assignments[:index]):
            raise JobError("invalid_request", f"--set gives {key} twice. Keep only one.")
        if flag_values.get(path) is not None and str(flag_values[path]) != str(value):
            raise JobError("invalid_request", f"{key} is given twice, by a flag and by --set. Keep only one.")


def _parse_assignment(assignment: str) -> tuple[_Path, Any]:
    """Split the KEY=VALUE of a --set into a path in the request and a value."""
    key, equals_sign, text = assignment.partition("=")
    if not (key and equals_sign):
        raise JobError("invalid_request", f"--set takes KEY=VALUE, such as steps=500, not {format_value(assignment)}.")
    path = tuple(key.strip().split("."))
    if path[0] not in ("params", "runpod"):
        path = ("params", *path)

    is_environment_variable = path[:-1] == ("runpod", "env")
    looks_like_yaml = text.startswith(("[", "{", '"', "'")) or text in ("null", "~", "false")
    is_text = path[-1] in _TEXT_PARAMS or (is_text_key(path[-1]) and not looks_like_yaml)
    if not text or is_text or is_environment_variable:
        return path, text
    try:
        return path, parse_yaml(text, "metadata" if path[:2] == ("params", "metadata") else path[-1])
    except yaml.YAMLError:
        return path, text
