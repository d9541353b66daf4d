"""The settings in which two jobs differ. Each is compared by the value that counted, whether typed or a default."""

import contextlib
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lorapod.client import Status
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params, place_of, preset_defaults
from lorapod.config.request import Params
from lorapod.console.form import PLACES
from lorapod.core import urls
from lorapod.core.advice import LABEL_BY_PARAM
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.models import MODELS, Model
from lorapod.run_state.fingerprint import DEFAULT_SEED

# These say where a job's files are, or whom it tells. A dataset is compared by its size.
_NOT_COMPARED = {"model", "name", "steps", "dataset_path", "dataset_files", "control_path", "mask_path", "config"}
_NOT_COMPARED |= {"output_path", "store", "allow_public_store", "metadata", "use_discord", "usd_per_hour", "gpu"}
_NOT_COMPARED |= {"max_cost_usd", "max_seconds"}
_PATH_KEYS = ("path", "folder_path", "control_path", "mask_path")
_OTHER_LABELS = {
    "save_every": "Steps between saves",
    "sample_every": "Steps between previews",
    "lora_alpha": "Alpha",
    "model_path": "Base weights",
    "low_noise_model_path": "Low-noise base weights",
    "datasets": "Concepts",
    "is_reg": "Regularisation",
}


@dataclass(frozen=True)
class Difference:
    label: str
    texts: tuple[str, str]


def differences(jobs: list[tuple[dict[str, Any], Status]]) -> list[Difference]:
    """Compare two jobs, each given by its request and its status. A request is empty if another computer has it."""
    columns = [_facts(status) for _, status in jobs]
    if all(request for request, _ in jobs):
        all_params = [request.get("params") or {} for request, _ in jobs]
        config_paths = [path for params in all_params for path in _flattened(params.get("config") or {})]
        for column, params, (_, status) in zip(columns, all_params, jobs, strict=True):
            column |= _settings(MODELS[status.model], params, config_paths)
    first, second = columns
    rows = [Difference(label, (_text(first.get(label)), _text(second.get(label)))) for label in first | second]
    return [row for row in rows if _differ(first.get(row.label), second.get(row.label))]


def _differ(first: Any, second: Any) -> bool:
    """Tell whether two values differ. One that is unset is the same as one that is switched off."""
    values = [None if value is False else _plain(value) for value in (first, second)]
    return bool(values[0] != values[1])


def _facts(status: Status) -> dict[str, Any]:
    count = ((status.result or {}).get("dataset") or {}).get("count")
    return {
        "Model": MODELS[status.model].title,
        "Pictures or clips in the dataset": count or "Not known yet",
        param_label("steps"): status.steps_total,
        "Runs on": PLACES[status.where],
        "GPU": status.gpu,
    }


def _settings(model: Model, given: dict[str, Any], config_paths: list[str]) -> dict[str, Any]:
    """Return each setting by its label. A key of the job file that no param stands for is named by its path."""
    params = {key: value for key, value in given.items() if value is not None}
    job_file = _flattened(params.get("config") or {})
    with contextlib.suppress(JobError, ValidationError):  # An earlier release may have accepted other values.
        parsed = Params.model_validate({key: value for key, value in params.items() if key != "dataset_files"})
        params = parsed.model_dump(mode="json", exclude_none=True)
        process = parse_process(merge_params(load_preset(model), parsed)).model_dump(mode="json")
        job_file = _flattened(process)
        params |= {key: process["datasets"][0][key] for key in ("resolution", "num_frames", "skip_bad_files")}
    values = {"seed": DEFAULT_SEED} | preset_defaults(model) | params
    places = {place: key for key in Params.model_fields if (place := place_of(key))}
    values |= {key: job_file[place] for place, key in places.items() if job_file.get(place) is not None}
    if job_file.get("network.linear_alpha") is None and "lora_alpha" not in params:
        values["lora_alpha"] = values["lora_rank"]
    if values["lora_alpha"] == values["lora_rank"]:  # It follows the rank, which has its own row.
        values["lora_alpha"] = "The same as the rank"
    values["network_type"] = values.get("network_type") == "lokr"
    if values.get("caption") in (None, "files", "missing"):
        values["caption"] = values.get("caption") == "missing"
    if values.get("model_path") == model.repo:
        del values["model_path"]

    settings = {param_label(key): values.get(key) for key in Params.model_fields if key not in _NOT_COMPARED}
    job_file["datasets"] = (given.get("config") or {}).get("datasets")  # The rest of them has rows of its own.
    return settings | {path: job_file.get(path) for path in config_paths if path not in places}


def _flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in section.items():
        flat[prefix + key] = value
        if isinstance(value, dict) and value and prefix + key != "validation":
            del flat[prefix + key]
            flat |= _flattened(value, f"{prefix}{key}.")
    return flat


def _plain(value: Any) -> Any:
    """Drop what is unset, the paths of datasets, and all of a link that may be its signature."""
    if isinstance(value, dict):
        kept = {key: _plain(item) for key, item in value.items() if key not in _PATH_KEYS}
        return {key: item for key, item in kept.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value)) or None
    if isinstance(value, str) and urls.is_link(value):
        return value.partition("?")[0]
    return None if value == "" else value


def _text(value: Any) -> str:
    value = _plain(value)
    if value is None:
        return "Not set"
    if isinstance(value, bool):
        return "On" if value else "Off"
    if isinstance(value, dict):
        texts = [
            _text(item) if key == "prompt" else f"{param_label(key)}: {_text(item)}" for key, item in value.items()
        ]
        return ", ".join(texts) or "Default"
    if isinstance(value, list):
        separator = ", " if all(isinstance(item, int | float) for item in value) else "\n"
        return separator.join(map(_text, value))
    if isinstance(value, float):
        return f"{value:g}"
    return Redactor().wording(urls.label(str(value)))


def param_label(param: str) -> str:
    return LABEL_BY_PARAM.get(param) or _OTHER_LABELS.get(param) or param.replace("_", " ").capitalize()
