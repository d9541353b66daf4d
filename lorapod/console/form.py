"""The settings as the user types them, and their conversion to and from a request's params.

The values stay text, and an empty one stands for the default. `form_checks.py` checks them.
"""

import os
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel

from lorapod.client.pod_options import AUTO
from lorapod.config.job_file import parse_yaml
from lorapod.core.advice import LABEL_BY_PARAM, OTHER_PARAMS
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.typed_values import typed_number, typed_sides
from lorapod.core.validation import as_list, is_oversized
from lorapod.models import Model

# The fields that have a param of the same name.
_TEXT_FIELDS = ("name", "trigger_word", "store")
_NUMBER_FIELDS = ("steps", "max_cost_usd", "num_frames", "learning_rate", "lora_rank", "batch_size", "seed")
_LIST_FIELDS = ("sample_prompts", "from_lora")  # with one entry on each line
# Each checkbox, with the param and the value that it stands for when it is ticked.
_CHECKBOXES: dict[str, tuple[str, str | bool]] = {
    "write_captions": ("caption", "missing"),
    "skip_bad_files": ("skip_bad_files", True),
    "validation": ("validation", True),
    "lokr": ("network_type", "lokr"),
}
PLACES = {"local": "This computer", "pod": "A rented pod", "endpoint": "A serverless endpoint"}
LABEL_BY_FIELD = {
    "model": LABEL_BY_PARAM["model"],
    **{name: LABEL_BY_PARAM[name] for name in (*_TEXT_FIELDS, *_NUMBER_FIELDS, "resolution", *_LIST_FIELDS)},
    **{name: LABEL_BY_PARAM[param] for name, (param, _) in _CHECKBOXES.items()},
    "where": "Run on",
    "endpoint": "Endpoint",
    "pod": LABEL_BY_PARAM["runpod.gpu"],
    "image": LABEL_BY_PARAM["runpod.image"],
    "more": OTHER_PARAMS,
}


class SettingsForm(BaseModel):
    """The values of the Settings page. The names of the fields are keys in desk.json."""

    model: str = ""
    trigger_word: str = ""
    steps: str = ""
    max_cost_usd: str = "5"
    where: Literal["local", "endpoint", "pod"] = "local"
    endpoint: str = ""
    pod: str = ""
    image: str = ""
    store: str = ""
    write_captions: bool = False
    skip_bad_files: bool = True  # safe here, because the Data page has shown each bad file
    name: str = ""
    resolution: str = ""
    num_frames: str = ""
    learning_rate: str = ""
    lora_rank: str = ""
    batch_size: str = ""
    seed: str = ""
    sample_prompts: str = ""
    from_lora: str = ""
    validation: bool = False
    lokr: bool = False
    more: str = ""  # "Other params": YAML with any other params, and the runpod block

    @classmethod
    def from_params(cls, params: dict[str, Any], runpod_block: dict[str, Any]) -> Self:
        """Fill in the fields that stand for a request's params and its runpod block."""
        params = dict(params)
        fields: dict[str, Any] = {name: str(params.pop(name, "")) for name in (*_TEXT_FIELDS, *_NUMBER_FIELDS)}
        fields["resolution"] = _joined(params.pop("resolution", []))
        for name in _LIST_FIELDS:
            entries = as_list(params.get(name, []))
            if entries and all(isinstance(entry, str) and len(entry.splitlines()) == 1 for entry in entries):
                fields[name] = "\n".join(as_list(params.pop(name)))
        for name, (param, value) in _CHECKBOXES.items():
            fields[name] = params.get(param) == value
            if fields[name]:
                del params[param]

        runpod_block = {key: value for key, value in runpod_block.items() if key != "env"}
        fields["image"] = runpod_block.pop("image", None) or ""
        fields["pod"] = _joined(runpod_block.pop("gpu", None) or [])
        if runpod_block:
            params["runpod"] = runpod_block
        return cls(**fields, more=redacted_yaml(params) if params else "")

    @property
    def gpu(self) -> str:
        return self.pod.strip() or AUTO

    def unused_fields(self, model: Model, kind: str) -> set[str]:
        """Return the fields that do not apply to this job. They are hidden and not sent, but keep their values."""
        applies = {
            "num_frames": model.kind == "video",
            "write_captions": kind != "edit",  # An edit's captions are instructions, which cannot be generated.
            "max_cost_usd": self.where != "local" or _this_computer_has_a_price(),
            "endpoint": self.where == "endpoint",
            "pod": self.where == "pod",
            "image": self.where == "pod",
            "store": self.where != "local",
        }
        return {name for name, is_used in applies.items() if not is_used}

    def params_by_field(self, model: Model, kind: str) -> dict[str, dict[str, Any]]:
        """Return the param of each field that applies and is filled in."""
        values: dict[str, Any] = {name: getattr(self, name).strip() for name in _TEXT_FIELDS}
        values |= {name: typed_number(getattr(self, name)) for name in _NUMBER_FIELDS}
        values["max_cost_usd"] = typed_number(self.max_cost_usd.strip().strip("$") or self.max_cost_usd)
        values["resolution"] = typed_sides(self.resolution)
        for name in _LIST_FIELDS:
            values[name] = [line.strip() for line in getattr(self, name).splitlines() if line.strip()]
        by_field = {name: {name: value} for name, value in values.items() if value not in ("", [])}
        by_field |= {name: {param: value} for name, (param, value) in _CHECKBOXES.items() if getattr(self, name)}
        unused = self.unused_fields(model, kind)
        return {name: params for name, params in by_field.items() if name not in unused}

    def other_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Parse "Other params", and return its params and its runpod block."""
        try:
            params = parse_yaml(self.more) or {}
        except (yaml.YAMLError, ValueError, RecursionError):
            params = None
        if not isinstance(params, dict) or is_oversized(params) or not isinstance(params.get("runpod") or {}, dict):
            raise JobError(
                "invalid_request",
                f'"{OTHER_PARAMS}" must be YAML with one setting on each line, such as "save_every: 100".',
            )
        runpod_block = params.pop("runpod", None) or {}
        if "env" in runpod_block:
            raise JobError(
                "invalid_request",
                f'Remove runpod.env from "{OTHER_PARAMS}". The console does not accept it, because it could hold '
                "secrets.",
            )
        return params, runpod_block

    def without_secrets(self) -> Self:
        """Return a copy that may be stored or shown. All text but the secrets stays as it was typed."""
        redactor = Redactor()
        values = redactor.settings(self.model_dump())
        values["more"] = redactor.wording(self.more)
        try:
            parsed = parse_yaml(values["more"])
        except (yaml.YAMLError, ValueError, RecursionError, JobError):
            parsed = None
        if not isinstance(parsed, dict) or is_oversized(parsed):  # No key tells a prompt from a signed link.
            values["more"] = redactor.caption(values["more"])
        elif isinstance(parsed.get("runpod"), dict) and parsed["runpod"].get("env"):
            values["more"] = redacted_yaml(parsed | {"runpod": parsed["runpod"] | {"env": None}})
        elif redactor.settings(parsed) != parsed:
            values["more"] = redacted_yaml(parsed)
        return self.model_validate(values)


def redacted_yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(Redactor().settings(data), sort_keys=False, allow_unicode=True)


def _joined(value: Any) -> str:
    return ", ".join(str(entry) for entry in as_list(value))


def _this_computer_has_a_price() -> bool:
    return bool(os.environ.get("LORAPOD_USD_PER_HOUR") or os.environ.get("RUNPOD_POD_ID"))
