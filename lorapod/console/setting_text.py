"""Settings as a person reads them: a model's defaults, and the differences between two forms."""

import contextlib
import json
from typing import Any

from lorapod.config.presets import preset_defaults
from lorapod.console.form import LABEL_BY_FIELD, PLACES, SettingsForm
from lorapod.core.advice import LABEL_BY_PARAM
from lorapod.core.errors import JobError
from lorapod.models import MODELS, Model
from lorapod.run_state.fingerprint import DEFAULT_SEED

# These say which job it is and what it trains on, and are not settings.
JOB_OWN_PARAMS = (
    *("name", "output_path", "model", "metadata"),
    *("dataset_path", "dataset_files", "datasets", "control_path", "mask_path"),
)
_EMPTY_MEANS = {
    "max_cost_usd": "automatic",
    "pod": "auto",
    **dict.fromkeys(("trigger_word", "name", "from_lora", "endpoint", "image", "more"), "none"),
}


def default_params(model: Model) -> dict[str, Any]:
    """Return the values that a model trains with where its fields are left empty."""
    defaults = {"seed": DEFAULT_SEED} | preset_defaults(model)
    if model.kind != "video":
        del defaults["num_frames"]
    return {param: value for param, value in defaults.items() if param in LABEL_BY_PARAM}


def describe_changes(old: SettingsForm, new: SettingsForm, ignored: set[str]) -> list[str]:
    """Return a line for each field that differs, such as "Steps: from 500 to the default"."""
    old = old.without_secrets()
    with contextlib.suppress(JobError):  # The same YAML can be written in several ways.
        if old.other_params() == new.other_params():
            ignored = ignored | {"more"}
    sentences = []
    for name, label in LABEL_BY_FIELD.items():
        before = _describe_field(old, name)
        after = _describe_field(new, name)
        if before != after and name not in ignored:
            sentences.append(f"{label}: from {before} to {after}")
    return sentences


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return ", ".join(as_text(entry) for entry in value) or "none"
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _describe_field(form: SettingsForm, name: str) -> str:
    value = getattr(form, name)
    if name == "model":
        return MODELS[value].title
    if name == "where":
        return PLACES[value].lower()
    if isinstance(value, bool):
        return as_text(value)
    text = "; ".join(line.strip() for line in value.strip().splitlines()).replace(":;", ":")
    if not text:
        return _EMPTY_MEANS.get(name, "the default")
    if name == "max_cost_usd":
        return "$" + text.strip("$ ").removesuffix(".0")
    return f'"{text}"' if name in ("trigger_word", "sample_prompts", "more") else text
