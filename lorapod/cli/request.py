"""A request from its file, with the flags on top."""

import dataclasses
from typing import Any

import yaml

from lorapod.cli.flags import RequestFlags
from lorapod.client.request_file import load_request
from lorapod.config.job_file import parse_yaml
from lorapod.core.errors import JobError
from lorapod.core.validation import shown

_TEXT_PARAMS = ("name", "trigger_word", "default_caption")


def request_of(flags: RequestFlags) -> dict[str, Any]:
    request = load_request(flags.file) if flags.file else {}
    given = {name: value for name, value in dataclasses.asdict(flags).items() if value not in (None, False, [])}
    if "model" in given:
        request["model"] = given.pop("model")
    if "resolution" in given:
        given["resolution"] = given["resolution"].split(",")
    if "dataset_path" in given:
        given["dataset_files"] = None
    for name in given.keys() - {"file", "assignments"}:
        assign(request, ["params", name], given[name])
    for assignment in flags.assignments or []:
        key, is_pair, text = assignment.partition("=")
        if not (key and is_pair):
            raise JobError("invalid_request", f"--set takes KEY=VALUE, such as steps=500, not {shown(assignment)}.")
        path = key.strip().split(".")
        path = path if path[0] in ("params", "runpod") else ["params", *path]
        is_text = path[-1] in _TEXT_PARAMS or path[:-1] == ["runpod", "env"]
        assign(request, path, text if is_text else _value(text))
    return request


def assign(request: dict[str, Any], path: list[str], value: Any) -> None:
    place = request
    for depth, key in enumerate(path[:-1], 1):
        if place.get(key) is None:
            place[key] = {}
        if not isinstance(place := place[key], dict):
            raise JobError("invalid_request", f"{'.'.join(path[:depth])} must be an object of keys and values.")
    place[path[-1]] = value


def _value(text: str) -> Any:
    try:
        return parse_yaml(text) if text else text
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
