"""The settings that a job keeps in its records, so that its LoRAs can be used without its request or its dataset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import yaml

from lorapod.config.job_file import parse_process, parse_yaml
from lorapod.config.samples import previews_of
from lorapod.config.schema import ModelOptions, ProcessConfig, SampleConfig
from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.formats.checkpoint import Fingerprint
from lorapod.formats.records import StoredSettings
from lorapod.models import MODELS, Model
from lorapod.run_state.fingerprint import STOCK

WEIGHTS_KEYS = ("name_or_path", "low_noise_name_or_path", "extras_name_or_path", "distilled_name_or_path")
_KEPT_KEYS: dict[str, Any] = {
    "trigger_word": True,
    "network": {"type", "linear", "rank", "linear_alpha", "alpha", "lokr_factor", "lokr_full_rank"},
    "train": {"steps", "lr", "dtype"},
    "model": dict.fromkeys([*WEIGHTS_KEYS, "arch", "is_flux", "model_paths"], True)
    | {"model_kwargs": set(ModelOptions.model_fields)},
    "sample": SampleConfig.model_fields.keys() - {"prompts", "samples"},
}


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """What a job's LoRAs were trained on, and how they were previewed."""

    model: Model
    process: ProcessConfig  # with the trigger words, base weights and previews' settings, but no prompts or data
    withheld: list[str]  # the keys of `process.model` whose web link may be signed, and was cut down to its host
    has_pairs: bool  # whether the job learned an edit
    has_own_prompts: bool  # false if the previews' prompts may be captions
    previews_have_inputs: bool  # whether a preview was made from a control image or a start picture
    uses_builtin_trainer: bool

    def with_weights(self, change: Callable[[str], str]) -> "JobSettings":
        """Return a copy in which `change` has been applied to each source of the base weights."""
        base = self.process.model
        sources: dict[str, Any] = {key: change(getattr(base, key)) for key in WEIGHTS_KEYS if getattr(base, key)}
        sources["model_paths"] = {name: change(source) for name, source in base.model_paths.items()}
        return replace(self, process=self.process.model_copy(update={"model": base.model_copy(update=sources)}))


def settings_to_store(
    model: Model, process: ProcessConfig, *, has_pairs: bool, has_own_prompts: bool, uses_builtin_trainer: bool
) -> StoredSettings:
    """Describe a job in a small record that holds no secret."""
    block = process.model_dump(mode="json", include=_KEPT_KEYS, exclude_none=True)
    resolution = max(max(dataset.resolution) for dataset in process.datasets)
    dataset = {"folder_path": "dataset", "resolution": [resolution]}
    block["datasets"] = [dataset | {"trigger_word": word} for word in process.trigger_words or [""]]
    base = block["model"]
    withheld = []
    for key in WEIGHTS_KEYS:
        source = base.get(key, "")
        if urls.scheme_of(source) in ("http", "https"):
            base[key] = f"https://{urlsplit(source.strip()).hostname}/"
            withheld.append(key)
        elif urls.is_link(source):
            base[key] = urls.label(source)
    if "name_or_path" in withheld and model.experts[1:] and "low_noise_name_or_path" not in base:
        base["low_noise_name_or_path"] = base["name_or_path"]  # the link had named its partner too
        withheld.append("low_noise_name_or_path")
    needs_inputs = model.needs_controls or model.starts_from_picture
    return StoredSettings(
        model=model.key,
        process=Redactor().data(block),
        withheld=withheld,
        has_pairs=has_pairs,
        has_own_prompts=has_own_prompts,
        previews_have_inputs=needs_inputs or any(preview.controls for preview in previews_of(model, process)),
        uses_builtin_trainer=uses_builtin_trainer,
    )


def settings_from_job_file(job_file: bytes, fingerprint: Fingerprint) -> StoredSettings | None:
    """Describe a job by the job file that its trainer wrote. Return None if that is missing or damaged."""
    try:
        model = MODELS[fingerprint["model"]]
        block = parse_yaml(job_file.decode())["config"]["process"][0]
        block["model"].pop("model_paths", None)  # they are folders on the worker that trained it
        if fingerprint["weights"] == STOCK:
            block["model"]["name_or_path"] = model.repo
        return settings_to_store(
            model,
            parse_process(block),
            has_pairs=model.needs_controls,
            has_own_prompts=False,  # The file does not tell them from captions.
            uses_builtin_trainer=fingerprint["the trainer"] == "lorapod",
        )
    except (JobError, yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        return None


def parse_settings(stored: StoredSettings) -> JobSettings:
    """Read stored settings. A caller may have written them, so a worker must check their paths as a request's."""
    if stored.model not in MODELS:
        raise JobError("conflict", f"The job trained {stored.model}, which this lorapod lacks. Update lorapod.")
    return JobSettings(
        model=MODELS[stored.model],
        process=parse_process(stored.process, "The stored job's "),
        withheld=stored.withheld,
        has_pairs=stored.has_pairs,
        has_own_prompts=stored.has_own_prompts,
        previews_have_inputs=stored.previews_have_inputs,
        uses_builtin_trainer=stored.uses_builtin_trainer,
    )
