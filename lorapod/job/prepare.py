"""From a request to a checked process block. Nothing here downloads or loads a model."""

import hashlib
import uuid
from dataclasses import dataclass
from typing import Any

from lorapod.context import LOCAL_JOB_ID
from lorapod.data.scan import dataset_report, scan_datasets
from lorapod.errors import JobError
from lorapod.jobfile.checks import check_fit
from lorapod.jobfile.presets import Block, load_preset, merge_params
from lorapod.jobfile.previews import fit_previews
from lorapod.jobfile.prompts import control_problem, previews_of
from lorapod.jobfile.schema import Process
from lorapod.jobfile.support import check_support
from lorapod.jobfile.text import parse_process
from lorapod.models import Model
from lorapod.redact import Redactor, map_leaves
from lorapod.request import Params
from lorapod.settings import Settings, absolute

_CONFIG = "params.config."


@dataclass(frozen=True, kw_only=True)
class Prepared:
    name: str
    model: Model
    block: Block  # what goes into the job file
    process: Process  # the same, parsed
    dataset: dict[str, Any]
    warnings: list[str]


def job_name(model: Model, params: Params, job_id: str) -> str:
    """The default follows the job id, so that a retry has the same one. Local runs all share an id."""
    unique = uuid.uuid4().bytes if job_id == LOCAL_JOB_ID else job_id.encode(errors="replace")
    return params.name or f"lora_{model.key}_{hashlib.sha256(unique).hexdigest()[:12]}"


def prepare(settings: Settings, model: Model, params: Params, name: str, redactor: Redactor) -> Prepared:
    if settings.unsupported:
        raise JobError(
            "invalid_request", f"The worker's {settings.unsupported[0]} is not supported by this version: unset it."
        )
    _check_text(params, redactor)
    preset = load_preset(model)
    preset["training_folder"] = str(settings.workspace / "output")
    preset["datasets"][0]["folder_path"] = str(settings.workspace / "dataset")
    block = merge_params(preset, params)
    process = parse_process(block, _CONFIG)
    warnings = check_support(process, strict=True, prefix=_CONFIG) if settings.own_trainer else []
    warnings += check_fit(model, process)
    datasets = scan_datasets(model, process)

    chosen = (params.config or {}).get("sample") or {}
    block["sample"] |= fit_previews(model, process, datasets, {key for key in chosen if chosen[key] is not None})
    block["sample"].pop("prompts", None)
    if not block["sample"]["samples"]:
        block["train"]["disable_sampling"] = True
    block["network"]["linear_alpha"] = process.network.lora_alpha
    _make_paths_absolute(block, process)
    process = parse_process(block, _CONFIG)
    for index, preview in enumerate(previews_of(model, process)):
        if problem := control_problem(model, preview):
            raise JobError("invalid_request", f"params.sample_prompts[{index}] cannot be drawn: {problem}.")

    report = dataset_report(model, datasets)
    warnings += report["warnings"]
    if not process.trigger_word and not any(item.caption for dataset in datasets for item in dataset.items):
        warnings.append("There are no captions and no trigger_word, so no prompt will call up what is learned.")
    return Prepared(name=name, model=model, block=block, process=process, dataset=report, warnings=warnings)


def _check_text(params: Params, redactor: Redactor) -> None:
    """Params end up in the job file and the LoRA's metadata, which people share."""
    for param, value in params.model_dump().items():
        leaves: list[Any] = []
        map_leaves(value, leaves.append)
        for text in (leaf for leaf in leaves if isinstance(leaf, str)):
            if redactor.finds_secret(text):
                raise JobError(
                    "invalid_request",
                    f"params.{param} holds a token or key: remove it, and set it in the worker's environment.",
                )


def _make_paths_absolute(block: Block, process: Process) -> None:
    """The trainer may run in another folder than the worker."""
    block["training_folder"] = str(absolute(process.training_folder))
    for written, dataset in zip(block["datasets"], process.datasets, strict=True):
        written["folder_path"] = str(absolute(dataset.folder_path))
        controls = [str(absolute(folder)) for folder in dataset.control_folders]
        for key in [key for key in written if key.startswith("control_path")]:
            del written[key]
        if controls:
            written["control_path"] = controls[0] if len(controls) == 1 else controls
    for item in block["sample"]["samples"]:
        item.update({key: str(absolute(path)) for key, path in item.items() if key.startswith("ctrl_img") and path})
