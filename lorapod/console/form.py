"""The settings as the user types them, and their conversion to and from a request.

The values stay text, and are not checked here. The request's schema checks them, so its messages apply.
"""

import os
import re
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel

from lorapod.client import Status
from lorapod.config.job_file import parse_yaml
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.typed_values import two_meanings
from lorapod.core.validation import as_list, is_oversized
from lorapod.models.choice import RECOMMENDED

# The fields that have a param of the same name.
_TEXT_FIELDS = ("name", "trigger_word", "store")
_NUMBER_FIELDS = ("steps", "max_cost_usd", "num_frames", "learning_rate", "lora_rank", "batch_size", "seed")
# Each checkbox, with the param and the value that it stands for when it is ticked.
_CHECKBOXES: dict[str, tuple[str, str | bool]] = {
    "write_captions": ("caption", "missing"),
    "skip_bad_files": ("skip_bad_files", True),
    "validation": ("validation", True),
    "lokr": ("network_type", "lokr"),
}
# The params that a new job does not take over from an earlier one.
_NOT_REUSED = ("name", "output_path", "model", "dataset_path", "dataset_files", "control_path")


class SettingsForm(BaseModel):
    """The values of the Settings tab. The names of the fields are keys in desk.json."""

    model: str = RECOMMENDED["image"]
    trigger_word: str = ""
    steps: str = ""
    max_cost_usd: str = "5"
    where: Literal["local", "endpoint", "pod"] = "local"
    endpoint: str = ""
    pod: str = "auto"
    image: str = ""
    store: str = ""
    write_captions: bool = False
    skip_bad_files: bool = True  # safe here, because the Data tab has shown each bad file
    name: str = ""
    resolution: str = ""
    num_frames: str = ""
    learning_rate: str = ""
    lora_rank: str = ""
    batch_size: str = ""
    seed: str = ""
    sample_prompts: str = ""
    validation: bool = False
    lokr: bool = False
    more: str = ""  # "Other params": YAML with any other params, and the runpod block

    def to_request(self, source_params: dict[str, str]) -> dict[str, Any]:
        """Build the request. A field that is filled in overrides the same key in "Other params"."""
        other_params = self._parse_other_params()
        runpod_block = dict(other_params.pop("runpod", None) or {})
        if self.image.strip():
            runpod_block["image"] = self.image.strip()

        request: dict[str, Any] = {"model": self.model, "params": other_params | source_params | self._field_params()}
        if runpod_block and self.where == "pod":
            request["runpod"] = runpod_block
        return request

    def target(self) -> dict[str, str]:
        """Return the keyword arguments that tell `Client.prepare` where the job runs."""
        if self.where == "local":
            return {}
        if self.where == "pod":
            return {"pod": self.pod.strip() or "auto"}
        if not self.endpoint.strip():
            raise JobError(
                "invalid_request",
                "Enter the endpoint in Settings. If you have no endpoint, create one with `lorapod deploy`.",
            )
        return {"endpoint": self.endpoint}

    @classmethod
    def from_job(cls, request: dict[str, Any], status: Status) -> Self:
        """Fill in a form for a new job with an earlier job's settings, leaving out its secrets."""
        params = {
            key: value
            for key, value in (request.get("params") or {}).items()
            if value is not None and key not in _NOT_REUSED
        }
        fields = _pop_fields(params)
        runpod_block = {key: value for key, value in (request.get("runpod") or {}).items() if key != "env"}
        fields["image"] = runpod_block.pop("image", None) or ""
        fields["pod"] = "auto" if runpod_block.get("gpu") else status.gpu or "auto"  # auto uses the block's GPUs
        fields["model"] = status.model
        fields["where"] = status.where
        fields["endpoint"] = status.endpoint or ""

        if runpod_block:
            params["runpod"] = runpod_block
        return cls(**Redactor().data(fields), more=redacted_yaml(params) if params else "")

    def _field_params(self) -> dict[str, Any]:
        """Return the params of the fields that are filled in."""
        params: dict[str, Any] = {}
        for name in (*_TEXT_FIELDS, *_NUMBER_FIELDS):
            text = getattr(self, name).strip()
            if text:
                params[name] = parse_number(text) if name in _NUMBER_FIELDS else text
        if self.where == "local" and not _this_computer_has_a_price():
            params.pop("max_cost_usd", None)

        resolutions = [parse_number(side) for side in re.findall(r"[^,\s]+", self.resolution)]
        if resolutions:
            params["resolution"] = resolutions
        prompts = [line.strip() for line in self.sample_prompts.splitlines() if line.strip()]
        if prompts:
            params["sample_prompts"] = prompts
        for name, (param, value) in _CHECKBOXES.items():
            if getattr(self, name):
                params[param] = value
        return params

    def _parse_other_params(self) -> dict[str, Any]:
        try:
            params = parse_yaml(self.more) or {}
        except (yaml.YAMLError, ValueError, RecursionError):
            params = None
        if not isinstance(params, dict) or is_oversized(params) or not isinstance(params.get("runpod") or {}, dict):
            raise JobError(
                "invalid_request",
                '"Other params" must be YAML with one setting on each line, such as "save_every: 100".',
            )
        if "env" in (params.get("runpod") or {}):
            raise JobError(
                "invalid_request",
                'Remove runpod.env from "Other params". The console does not accept it, because it could hold secrets.',
            )
        return params


def redacted_yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(Redactor().data(data), sort_keys=False, allow_unicode=True)


def parse_number(text: str) -> int | float | str:
    """Convert plain digits to a number. Return any other text as it is, for the schema to accept or refuse."""
    if re.fullmatch(r"\d{1,15}", text, re.ASCII):
        return int(text)
    if re.fullmatch(r"\d{0,15}\.\d{1,15}", text, re.ASCII) and not two_meanings(text):
        return float(text)
    return text


def _pop_fields(params: dict[str, Any]) -> dict[str, Any]:
    """Remove the params that have a field in the form, and return the values for those fields."""
    fields: dict[str, Any] = {name: str(params.pop(name, "")) for name in (*_TEXT_FIELDS, *_NUMBER_FIELDS)}
    fields["resolution"] = ", ".join(str(side) for side in as_list(params.pop("resolution", [])))
    prompts = params.get("sample_prompts")
    if prompts and all(isinstance(prompt, str) for prompt in prompts):
        fields["sample_prompts"] = "\n".join(params.pop("sample_prompts"))
    for name, (param, value) in _CHECKBOXES.items():
        fields[name] = params.get(param) == value
        if fields[name]:
            del params[param]
    return fields


def _this_computer_has_a_price() -> bool:
    return bool(os.environ.get("LORAPOD_USD_PER_HOUR") or os.environ.get("RUNPOD_POD_ID"))
