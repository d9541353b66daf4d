"""What is wrong with each field of the settings. The request's own schema and checks decide, and nothing is read."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lorapod.client.pod_options import parse_options
from lorapod.config.checks import check_fit
from lorapod.config.from_lora import lora_sources
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params, parse_request
from lorapod.config.schema import ProcessConfig
from lorapod.console.form import LABEL_BY_FIELD, SettingsForm
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import MASK
from lorapod.models import Model
from lorapod.stores.url import parse_store_url

NO_ENDPOINT = (
    'Enter the id or the name of your endpoint under "Endpoint". If you have none, choose a rented pod, which needs '
    "no setting up."
)


@dataclass
class CheckedForm:
    params: dict[str, Any] = field(default_factory=dict)  # of the fields that are valid
    runpod_block: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # a message for each of the other fields

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Note a failure of the block as the problem of this field."""
        try:
            yield
        except JobError as error:
            self.problems[name] = str(error)


def check_form(form: SettingsForm, model: Model, kind: str) -> CheckedForm:
    """Check each field by itself."""
    checked = CheckedForm()
    for name, params in form.params_by_field(model, kind).items():
        with checked.checking(name):
            _require_whole(name, params)
            _require_valid(model, params)
            if name == "store":
                _require_store(params["store"])
            checked.params |= params

    with checked.checking("more"):
        other_params, runpod_block = form.other_params()
        _require_whole("more", [other_params, runpod_block])
        for param, value in checked.params.items():
            if other_params.get(param, value) != value:
                raise JobError("invalid_request", f"{param} is also set by {param_name(param)}. Keep only one of them.")
        if other_params:
            _require_valid(model, other_params | checked.params)
        if form.where == "pod":
            parse_options(runpod_block)
            checked.runpod_block = runpod_block
        checked.params = other_params | checked.params

    if form.where == "endpoint" and not form.endpoint.strip():
        checked.problems["endpoint"] = NO_ENDPOINT
    if form.where == "pod":
        with checked.checking("pod"):
            parse_options({"gpu": form.gpu})
    if form.where == "pod" and form.image.strip():
        with checked.checking("image"):
            parse_options({"image": form.image.strip()})
            checked.runpod_block["image"] = form.image.strip()
    return checked


def parse_params(model: Model, params: dict[str, Any]) -> tuple[Params, ProcessConfig]:
    """Return the params as the schema reads them, and the job that they make of the model's preset."""
    parsed = parse_request({"model": model.key, "params": params}, {}).params
    return parsed, parse_process(merge_params(load_preset(model), parsed), "params.config.")


def _require_valid(model: Model, params: dict[str, Any]) -> None:
    parsed, process = parse_params(model, params)
    check_fit(model, process)
    lora_sources(parsed, model, process)


def _require_store(text: str) -> None:
    """A remote job's store can be a folder on its volume, but never one that is relative to this computer's."""
    if parse_store_url(text, param_name("store")).kind == "folder" and not text.startswith("/"):
        raise JobError("invalid_request", f"{param_name('store')} must start with hf:// or s3://, or be left empty.")


def _require_whole(name: str, value: Any) -> None:
    if MASK in json.dumps(value, default=str):
        raise JobError(
            "invalid_request",
            f'"{LABEL_BY_FIELD[name]}" had a secret, which the console does not keep. Replace {MASK}, or remove it.',
        )
