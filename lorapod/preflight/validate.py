"""From a request to a checked process block. Nothing here downloads or loads a model."""

import copy
import hashlib
import uuid
from dataclasses import dataclass
from typing import Any

from lorapod.config.checks import check_fit
from lorapod.config.job_file import parse_process
from lorapod.config.presets import Block, load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.samples import control_problem, previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.config.supported_keys import check_support
from lorapod.core import allowed_paths
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor, map_leaves
from lorapod.core.settings import LOCAL_JOB_ID, Settings, absolute
from lorapod.core.urls import is_link, is_stored
from lorapod.data.default_samples import fit_previews
from lorapod.data.items import ScannedDataset
from lorapod.data.report import dataset_report
from lorapod.formats.output_folder import OutputFolder
from lorapod.models import Model
from lorapod.report.push_to_hub import push_location

_CONFIG = "params.config."


@dataclass(frozen=True, kw_only=True)
class CheckedJob:
    """A request that is sound as far as can be told without its dataset."""

    name: str
    model: Model
    params: Params
    block: Block  # what goes into the job file
    process: ProcessConfig  # the same, parsed
    warnings: list[str]

    @property
    def callers_folder(self) -> bool:
        """Whether the caller chose the output folder."""
        return bool(self.params.output_path or (self.params.config or {}).get("training_folder"))

    @property
    def will_caption(self) -> bool:
        return self.params.caption in ("missing", "all")


@dataclass(frozen=True, kw_only=True)
class PreparedJob(CheckedJob):
    datasets: list[ScannedDataset]
    report: dict[str, Any]


def job_name(model: Model, params: Params, job_id: str) -> str:
    """The default follows the job id, so that a retry has the same one. Local runs all share an id."""
    unique = uuid.uuid4().bytes if job_id == LOCAL_JOB_ID else job_id.encode(errors="replace")
    return params.name or f"lora_{model.key}_{hashlib.sha256(unique).hexdigest()[:12]}"


def check_request(settings: Settings, model: Model, params: Params, name: str, redactor: Redactor) -> CheckedJob:
    if params.dataset_files is not None and params.dataset_path:
        raise _invalid("params.dataset_files and params.dataset_path are both set: keep one.")
    if params.caption in ("missing", "all") and model.max_controls:
        raise _invalid(f'params.caption must be "files" for {model.key}, whose captions are instructions: write them.')
    preset = load_preset(model)
    preset["training_folder"] = str(settings.workspace / "output")
    preset["datasets"][0]["folder_path"] = str(settings.workspace / "dataset")
    block = merge_params(preset, params)
    process = parse_process(block, _CONFIG)
    warnings = check_support(process, strict=True, prefix=_CONFIG) if settings.own_trainer else []
    warnings += check_fit(model, process)
    if process.validation and not settings.own_trainer:
        raise _invalid("params.validation needs our own trainer: remove it, or unset the worker's AI_TOOLKIT_DIR.")
    if any(dataset.manifest for dataset in process.datasets):
        raise _invalid(f"{_CONFIG}datasets.manifest is for the worker to write: remove it.")
    if process.fingerprint:
        raise _invalid(f"{_CONFIG}fingerprint is for the worker to write: remove it.")
    push_location(process.save)  # raises if it names no repo
    if is_link(process.training_folder):
        raise _invalid("params.output_path is a link: give a folder on the worker, and pass the link as params.store.")
    controls = [path for item in process.sample.items for path in item.control_files]
    if any(is_link(path) and not is_stored(path) for path in controls):
        raise _invalid("A preview's ctrl_img is a link: give a file on the worker, or none to borrow the dataset's.")
    _check_text(params, redactor)
    _make_paths_absolute(block, process)
    stored = {absolute(path) for path in controls if is_stored(path)}
    controls = [str(path) for each in previews_of(model, process) for path in each.controls if path not in stored]
    allowed_paths.require_allowed(
        settings, block | {"output_path": str(OutputFolder.of(name, process).folder), "ctrl_img": controls}
    )
    process = parse_process(block, _CONFIG)
    return CheckedJob(name=name, model=model, params=params, block=block, process=process, warnings=warnings)


def with_datasets(settings: Settings, job: CheckedJob, local: Block, datasets: list[ScannedDataset]) -> PreparedJob:
    """`local` is the job's block with its sources fetched."""
    block, model = copy.deepcopy(local), job.model
    chosen = {key for key, value in ((job.params.config or {}).get("sample") or {}).items() if value is not None}
    block["sample"] |= fit_previews(model, job.process, datasets, chosen, settings.limits.pixels)
    block["sample"].pop("prompts", None)
    if not block["sample"]["samples"]:
        block["train"]["disable_sampling"] = True
    block["network"]["linear_alpha"] = job.process.network.lora_alpha
    process = parse_process(block, _CONFIG)
    for index, preview in enumerate(previews_of(model, process)):
        if problem := control_problem(model, preview):
            raise _invalid(f"params.sample_prompts[{index}] cannot be drawn: {problem}.")

    report = dataset_report(model, datasets, items=False, will_caption=job.will_caption)
    warnings = job.warnings + report["warnings"]
    has_captions = any(dataset.caption_of(item) for dataset in datasets for item in dataset.items)
    if not (process.trigger_word or has_captions or job.will_caption):
        warnings.append("There are no captions and no trigger_word, so no prompt will call up what is learned.")
    return PreparedJob(
        name=job.name,
        model=model,
        params=job.params,
        block=block,
        process=process,
        warnings=warnings,
        datasets=datasets,
        report=report,
    )


def _invalid(message: str) -> JobError:
    return JobError("invalid_request", message)


def _check_text(params: Params, redactor: Redactor) -> None:
    """Params end up in the job file and the LoRA's metadata, which people share. Sources do not, and a
    signed link may well hold a key's id."""
    values = params.model_dump(exclude={"dataset_files", "dataset_path", "control_path", "mask_path"})
    for param, value in values.items():
        leaves: list[Any] = []
        map_leaves(value, leaves.append)
        for text in (leaf for leaf in leaves if isinstance(leaf, str) and not (param == "config" and is_link(leaf))):
            if redactor.finds_secret(text):
                raise _invalid(
                    f"params.{param} holds a token or key: remove it, and set it in the worker's environment."
                )


def _make_paths_absolute(block: Block, process: ProcessConfig) -> None:
    """The trainer may run in another folder than the worker."""

    def source(text: str) -> str:
        return text if is_link(text) else str(absolute(text))

    block["training_folder"] = str(absolute(process.training_folder))
    if process.log_dir:
        block["log_dir"] = str(absolute(process.log_dir))
    if loras := [source(path) for path in process.network.pretrained_lora_path if path]:
        block["network"]["pretrained_lora_path"] = loras if loras[1:] else loras[0]
    for written, dataset in zip(block["datasets"], process.datasets, strict=True):
        for key in [key for key in written if key.startswith("control_path") or key == "mask_path"]:
            del written[key]
        written["folder_path"] = source(dataset.folder_path)
        if controls := [source(folder) for folder in dataset.control_folders]:
            written["control_path"] = controls[0] if len(controls) == 1 else controls
        if dataset.mask_path:
            written["mask_path"] = source(dataset.mask_path)
    for item in block["sample"].get("samples") or []:
        item.update({key: source(str(path)) for key, path in item.items() if key.startswith("ctrl_img") and path})
