"""Checking a request, and turning it into a job file's process block. Nothing here downloads or loads a model."""

import copy
import hashlib
import posixpath
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapod.config.checks import check_fit
from lorapod.config.from_lora import lora_sources
from lorapod.config.job_file import parse_process
from lorapod.config.metadata import holds_secret
from lorapod.config.presets import RawSection, load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.samples import control_problem, previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.config.scoring import score_model
from lorapod.config.single_files import file_sources
from lorapod.config.supported_keys import check_support
from lorapod.core import allowed_paths
from lorapod.core.advice import key_or_label, option_name, param_name, param_with_flag
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import LOCAL_JOB_ID, Settings, absolute_path
from lorapod.core.urls import is_link, is_stored
from lorapod.data.default_samples import fit_previews
from lorapod.data.items import ScannedDataset, is_scorable
from lorapod.data.report import dataset_report
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import OWNER_FILE
from lorapod.models import Model
from lorapod.preflight.single_video import first_source, is_named_as_video, video_params
from lorapod.report.push_to_hub import push_location
from lorapod.weights.verify import check_local_configs

_CONFIG_PREFIX = "params.config."  # how an error names a key of the process block
_SOURCE_PARAMS = {"dataset_files", "dataset_path", "control_path", "mask_path", "from_lora"}
_WEIGHT_PARAMS = {
    "model_path",
    "low_noise_model_path",
    "name_or_path",
    "low_noise_name_or_path",
    "distilled_name_or_path",
}
_OUTPUT_KEYS = {"training_folder", "output_path", "log_dir"}
_SOURCE_KEY = re.compile(r"((folder|control|mask|pretrained_lora)_)?path(_\d)?")  # the keys that take a link


@dataclass(frozen=True, kw_only=True)
class CheckedJob:
    """A request that has passed every check that does not need its dataset."""

    name: str
    model: Model
    params: Params
    block: RawSection  # the process block that goes into the job file
    process: ProcessConfig  # the same block, parsed
    warnings: list[str]
    redactor: Redactor = field(repr=False, compare=False)  # it also knows the keys that came with the request

    @property
    def caller_chose_folder(self) -> bool:
        """Tell whether the request names its output folder."""
        return bool(self.params.output_path or (self.params.config or {}).get("training_folder"))

    @property
    def will_caption(self) -> bool:
        """Tell whether the request asks for automatic captions."""
        return _asks_for_captions(self.params)


@dataclass(frozen=True, kw_only=True)
class PreparedJob(CheckedJob):
    """A checked job whose dataset has been read. Its block has local paths, and lists its previews."""

    datasets: list[ScannedDataset]
    report: dict[str, Any]  # the result's `dataset` field


def job_name(model: Model, params: Params, job_id: str) -> str:
    """Return the name that the request gives, or else one derived from the job id, which a retry shares.

    All local runs have the same id, so their default names are random.
    """
    if params.name:
        return params.name
    unique = uuid.uuid4().bytes if job_id == LOCAL_JOB_ID else job_id.encode()
    return f"lora_{model.key}_{hashlib.sha256(unique).hexdigest()[:12]}"


def check_request(settings: Settings, model: Model, params: Params, name: str, redactor: Redactor) -> CheckedJob:
    """Merge the params into the model's preset, and raise for any mistake that shows without the dataset."""
    _check_param_combinations(params)
    if model.kind == "video" and is_named_as_video(first_source(params)):
        params = params.model_copy(update=Params(**video_params(model, params)).model_dump(exclude_unset=True))
    preset = load_preset(model)
    preset["training_folder"] = str(settings.workspace / "output")
    preset["datasets"][0]["folder_path"] = str(settings.workspace / "dataset")
    block = merge_params(preset, params)
    process = parse_process(block, _CONFIG_PREFIX)
    if params.from_lora:
        if not settings.uses_builtin_trainer:
            raise _invalid(
                f"{param_name('params.from_lora')} needs lorapod's trainer. Unset the worker's AI_TOOLKIT_DIR, or "
                "give a LoRA from ostris/ai-toolkit as params.config.network.pretrained_lora_path."
            )
        block["network"]["pretrained_lora_path"] = lora_sources(params, model, process)
        process = parse_process(block, _CONFIG_PREFIX)

    warnings = _check_trainer_support(settings, model, process)
    if model.needs_controls or any(dataset.control_folders for dataset in process.datasets):
        _refuse_automatic_captions(params)
    _check_reserved_keys(process)
    _check_locations(process)
    refuse_secrets(params.model_dump(exclude=_SOURCE_PARAMS), redactor)
    _make_paths_absolute(block, process)
    _check_allowed_paths(settings, model, name, block, process)
    check_local_configs(model, process.model)
    process = parse_process(block, _CONFIG_PREFIX)
    return CheckedJob(
        name=name, model=model, params=params, block=block, process=process, warnings=warnings, redactor=redactor
    )


def with_datasets(
    settings: Settings, job: CheckedJob, local: RawSection, datasets: list[ScannedDataset]
) -> PreparedJob:
    """Add the scanned datasets to a job, and fit its previews to them. `local` is its block with local sources."""
    model = job.model
    if any(dataset.has_pairs for dataset in datasets):  # the scan may have found them inside a dataset's folder
        _refuse_automatic_captions(job.params)
    block = copy.deepcopy(local)
    sample_config = (job.params.config or {}).get("sample") or {}
    keys_set_by_caller = {key for key, value in sample_config.items() if value is not None}
    is_scored = score_model(settings, job.process) is not None
    with_subsets = job.process.model_copy(update={"datasets": [dataset.settings for dataset in datasets]})
    block["sample"] |= fit_previews(
        model, with_subsets, datasets, keys_set_by_caller, settings.limits.pixels, is_scored=is_scored
    )
    block["sample"].pop("prompts", None)
    if not block["sample"]["samples"]:
        block["train"]["disable_sampling"] = True
    block["network"]["linear_alpha"] = job.process.network.lora_alpha
    process = parse_process(block, _CONFIG_PREFIX)
    previews = previews_of(model, process)
    for index, preview in enumerate(previews):
        problem = control_problem(model, preview)
        if problem:
            prompt = option_name(f"params.sample_prompts[{index}]", f"--sample-prompt number {index + 1}")
            raise _invalid(f"{prompt} cannot be generated: {problem}.")

    report = dataset_report(model, process, datasets, items=False, will_caption=job.will_caption)
    warnings = job.warnings + report["warnings"]
    has_captions = any(dataset.caption_of(item) for dataset in datasets for item in dataset.items)
    if not (process.trigger_words or has_captions or job.will_caption):
        warnings.append(
            f"There are no captions and no {key_or_label('trigger_word')}, so a prompt has no words with which to ask "
            f"for your subject. Set {param_with_flag('trigger_word')}, or add captions."
        )
    lacks_subject = bool(previews) and not any(preview.shows_subject for preview in previews)
    if is_scored and is_scorable(datasets) and lacks_subject:
        warnings.append(
            "No preview prompt asks for your subject, so the previews are not scored and no save is recommended. "
            f"Put the trigger word into one of the {option_name('params.sample_prompts', '--sample-prompt texts')}."
        )
    return PreparedJob(
        name=job.name,
        model=model,
        params=job.params,
        block=block,
        process=process,
        warnings=warnings,
        redactor=job.redactor,
        datasets=datasets,
        report=report,
    )


def _invalid(message: str) -> JobError:
    return JobError("invalid_request", message)


def _asks_for_captions(params: Params) -> bool:
    return params.caption in ("missing", "all")


def _check_param_combinations(params: Params) -> None:
    if params.dataset_files is not None and params.dataset_path:
        raise _invalid("params.dataset_files and params.dataset_path are both set. Remove one of them.")


def _refuse_automatic_captions(params: Params) -> None:
    if _asks_for_captions(params):
        caption = param_name("params.caption")
        raise _invalid(
            f'{caption} must be "files" to learn an edit. The captions of pairs are editing instructions, which you '
            "must write yourself."
        )


def _check_trainer_support(settings: Settings, model: Model, process: ProcessConfig) -> list[str]:
    """Raise if the worker's trainer or the model cannot do what the block asks. Return any warnings."""
    if settings.uses_builtin_trainer:
        return check_support(process, strict=True, prefix=_CONFIG_PREFIX) + check_fit(model, process)
    if model.spec.upstream_components is None:
        raise _invalid(
            f"{model.key} needs lorapod's trainer, because ostris/ai-toolkit reads its weights in another format. "
            "Choose another model, or unset the worker's AI_TOOLKIT_DIR."
        )
    if file_sources(model, process.model):
        raise _invalid(
            "A base model in a single file needs lorapod's trainer. Give a diffusers folder or repo, or unset the "
            "worker's AI_TOOLKIT_DIR."
        )
    warnings = check_fit(model, process)  # which keys a checkout supports is not known here
    if process.validation:
        raise _invalid(
            f"{param_name('params.validation')} needs lorapod's trainer. Remove it, or unset the worker's "
            "AI_TOOLKIT_DIR."
        )
    return warnings


def _check_reserved_keys(process: ProcessConfig) -> None:
    if any(dataset.manifest for dataset in process.datasets):
        raise _invalid(f"{_CONFIG_PREFIX}datasets.manifest is set by the worker. Remove it from the request.")
    if any(dataset.subset is not None for dataset in process.datasets):
        raise _invalid(f"{_CONFIG_PREFIX}datasets.subset is set by the worker. Remove it from the request.")
    if process.fingerprint:
        raise _invalid(f"{_CONFIG_PREFIX}fingerprint is set by the worker. Remove it from the request.")


def _check_locations(process: ProcessConfig) -> None:
    """Raise if the Hub repo is malformed, or a link is given where a path on the worker is required."""
    push_location(process.save)  # raises if push_to_hub names no repo
    if is_link(process.training_folder):
        raise _invalid(
            "params.output_path is a link, but must be a folder on the worker. Put the link in "
            f"{param_name('params.store')}."
        )
    if any(is_link(path) and not is_stored(path) for path in _preview_control_files(process)):
        raise _invalid(
            "A preview's ctrl_img is a link, but must be a file on the worker. Without ctrl_img, the preview uses a "
            "control image from the dataset."
        )


def _preview_control_files(process: ProcessConfig) -> list[str]:
    return [path for item in process.sample.items for path in item.control_files]


def refuse_secrets(params: dict[str, Any], redactor: Redactor) -> None:
    """Raise if a param holds a token or key, since params end up in LoRAs and pictures, which people share.

    Sources are exempt: they are written to neither, and a signed link may well hold a key's id.
    """
    for param, value in params.items():
        if param == "metadata":
            has_secret = holds_secret(value, redactor)
        else:
            has_secret = any(map(redactor.contains_secret, _texts_but_sources(param, value)))
        if has_secret:
            name = param_name(f"params.{param}")
            raise _invalid(
                f"{name} holds a token or key. Remove the secret from the request, and set it in the worker's "
                "environment."
            )


def _texts_but_sources(key: str, value: Any) -> Iterator[str]:
    """Yield every key and text in a param, except the links to its sources. A prompt that starts with a link counts."""
    if isinstance(value, dict):
        for inner_key, item in value.items():
            yield str(inner_key)
            yield from _texts_but_sources(str(inner_key), item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_but_sources(key, item)
    elif isinstance(value, str) and not (is_link(value) and (_SOURCE_KEY.fullmatch(key) or key in _WEIGHT_PARAMS)):
        yield value


def _check_allowed_paths(
    settings: Settings, model: Model, name: str, block: RawSection, process: ProcessConfig
) -> None:
    """Raise if the job would read or write outside the folders that the operator allows, or read another job's."""
    stored_controls = {absolute_path(path) for path in _preview_control_files(process) if is_stored(path)}
    controls = [path for preview in previews_of(model, process) for path in preview.controls]
    derived_paths = {
        "output_path": str(OutputFolder.of(name, process).folder),
        "ctrl_img": [str(path) for path in controls if path not in stored_controls],
        "name_or_path": list(file_sources(model, process.model).values()),  # one may be found by the other's name
    }
    allowed_paths.require_allowed_paths(settings, block | derived_paths)
    if settings.serverless:
        inputs = {key: value for key, value in (block | derived_paths).items() if key not in _OUTPUT_KEYS}
        allowed_paths.require_apart_from(private_folders(settings), inputs)


def private_folders(settings: Settings) -> list[Path]:
    """List where a worker keeps its callers' files: its state folder, and the jobs' default output folders."""
    output = settings.workspace / "output"
    owner_files = [*output.glob(f"*/{OWNER_FILE}"), *output.glob(f"_*/*/{OWNER_FILE}")]
    return [settings.state_dir, *(path.parent for path in owner_files)]


def _make_paths_absolute(block: RawSection, process: ProcessConfig) -> None:
    """Rewrite the block's paths, because the trainer may have another working directory than the worker."""
    block["training_folder"] = str(absolute_path(process.training_folder))
    if process.log_dir:
        block["log_dir"] = str(absolute_path(process.log_dir))
    loras = [absolute_source(path) for path in process.network.pretrained_lora_path if path]
    if loras:
        block["network"]["pretrained_lora_path"] = _one_or_list(loras)

    for entry, dataset in zip(block["datasets"], process.datasets, strict=True):
        for key in list(entry):
            if key.startswith("control_path") or key == "mask_path":
                del entry[key]
        entry["folder_path"] = absolute_source(dataset.folder_path)
        controls = [absolute_source(folder) for folder in dataset.control_folders]
        if controls:
            entry["control_path"] = _one_or_list(controls)
        if dataset.mask_path:
            entry["mask_path"] = absolute_source(dataset.mask_path)

    for sample in block["sample"].get("samples") or []:
        for key, path in list(sample.items()):
            if key.startswith("ctrl_img") and path:
                sample[key] = absolute_source(str(path))


def absolute_source(source: str) -> str:
    """Make a path absolute. A link is returned as it is."""
    if source.startswith("/"):  # It may be a worker's path, to which Windows would add a drive.
        return posixpath.normpath(source)
    return source if is_link(source) else str(absolute_path(source))


def _one_or_list(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values
