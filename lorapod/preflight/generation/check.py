"""Checking a `generate` request against the jobs that it names. Nothing here reads a LoRA, a picture or weights."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lorapod.config.checks import check_fit
from lorapod.config.distilled import distilled_source
from lorapod.config.generate_params import CONTROL_KEYS, GenerateParams, SentJob, is_data_uri
from lorapod.config.generate_request import GenerateRequest
from lorapod.config.job_file import parse_process
from lorapod.config.presets import RawSection, generation_defaults, load_preset
from lorapod.config.schema import ProcessConfig
from lorapod.config.single_files import file_sources
from lorapod.config.supported_keys import check_support
from lorapod.config.supported_models import find_model
from lorapod.config.trigger import fill_trigger
from lorapod.core import allowed_paths
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.core.urls import is_link
from lorapod.core.validation import MAX_TEXT
from lorapod.formats.records import StoredSettings
from lorapod.models import DEFAULT_MODEL, MODELS, Model
from lorapod.models.spec import Distilled
from lorapod.preflight.generation.loras import ChosenFile, Stack, choose_stacks
from lorapod.preflight.validate import absolute_source, private_folders, refuse_secrets
from lorapod.run_state.job_settings import JobSettings, parse_settings
from lorapod.run_state.trained_job import TrainedJob

_CONFIG_PREFIX = "params.config."
# The keys of a job's `model` that say which weights it was trained on, and the param that replaces each.
_PARAM_BY_WEIGHTS_KEY = {
    "name_or_path": "params.model_path",
    "low_noise_name_or_path": "params.low_noise_model_path",
    "extras_name_or_path": "params.config.model.extras_name_or_path",
    "distilled_name_or_path": "params.config.model.distilled_name_or_path",
    "model_paths": "params.model_path",
}


@dataclass(frozen=True, kw_only=True)
class PictureDefaults:
    """What a picture gets if neither its prompt nor the request sets it."""

    area: float  # in pixels
    aspect: float
    num_frames: int
    fps: float
    sample_steps: int
    guidance_scale: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class CheckedGeneration:
    """A request that has passed every check that needs none of its files."""

    model: Model
    params: GenerateParams
    process: ProcessConfig  # only its device, its dtype and its `model` count
    distilled: Distilled | None  # the sibling that takes the transformer's place
    stacks: list[Stack]  # one for each of the request's steps
    trigger_word: str | None  # None without a job, and then "[trigger]" is ordinary text
    defaults: PictureDefaults
    warnings: list[str]

    @property
    def lora_files(self) -> list[ChosenFile]:
        """Each file once."""
        files = {file.id: file for stack in self.stacks for lora in stack for file in lora.files.values()}
        return list(files.values())


def check_generation(
    settings: Settings, request: GenerateRequest, jobs: Mapping[str, TrainedJob], redactor: Redactor, job_id: str
) -> CheckedGeneration:
    """Work out the model, the weights and the LoRAs, and raise for any mistake that shows without the files.

    `jobs` has what `find_job` returns for each of `params.job_names`. The first of them gives the base weights. The
    default seed comes from `job_id`.
    """
    params = request.params
    texts = params.model_dump(exclude={"loras": True, "prompts": {"__all__": set(CONTROL_KEYS)}})
    refuse_secrets(texts | {"loras": [entry.name for entry in params.entries]}, redactor)
    trained = {
        entry.name: _sent_settings(entry.job) if entry.job else jobs[entry.name].settings
        for entry in params.entries
        if entry.name
    }
    refuse_secrets({"loras": [job.process.prompt_trigger for job in trained.values()]}, redactor)
    first = next(iter(trained.values()), None)
    model = _choose_model(request, trained)
    process = parse_process(_block(model, params, first), _CONFIG_PREFIX)
    warnings = check_support(process, strict=True, prefix=_CONFIG_PREFIX)
    distilled = _choose_distilled(model, params, process)
    if first and not params.model_path:
        _require_known_weights(first, params, uses_distilled=distilled is not None)
        warnings += _other_base_warnings(trained)
    checked = CheckedGeneration(
        model=model,
        params=params,
        process=process,
        distilled=distilled,
        stacks=choose_stacks(params, jobs, model, process, redactor),
        trigger_word=_trigger_word(params, trained),
        defaults=_defaults(model, first, distilled, job_id),
        warnings=warnings,
    )
    _check_allowed_paths(settings, checked)
    check_fit(model, process)  # its warnings are about training
    _check_prompts(model, params)
    _check_filled_lengths(params, checked.trigger_word or "")
    return checked


@functools.cache
def _preset(model_key: str) -> tuple[RawSection, RawSection]:
    """Return a model's preset and its defaults for generating, neither of which may be changed."""
    model = MODELS[model_key]
    return load_preset(model), generation_defaults(model)


def _sent_settings(job: SentJob) -> JobSettings:
    try:
        return parse_settings(StoredSettings.model_validate(job.settings))
    except ValidationError:
        raise _invalid("A job in params.loras has settings that are not a job's. Give its LoRA as a source.") from None


def _choose_model(request: GenerateRequest, trained: Mapping[str, JobSettings]) -> Model:
    named = request.named_model
    first_key = next((job.model.key for job in trained.values()), DEFAULT_MODEL)
    model = find_model(first_key if named is None else named)
    for name, job in trained.items():
        if job.model != model:
            fix = f"Remove {param_name('model')}, as the job sets it" if named else "Use jobs of one model together"
            raise _invalid(f"{name} was trained on {job.model.key}, but the request is for {model.key}. {fix}.")
    return model


def _block(model: Model, params: GenerateParams, job: JobSettings | None) -> RawSection:
    """Build a process block. The job overrides the preset, and the request overrides both."""
    preset, _ = _preset(model.key)
    config = params.config.model_dump(exclude_none=True) if params.config else {}
    base = {key: value for key, value in preset["model"].items() if key != "assistant_lora_path"}
    dtype = preset["train"]["dtype"]
    if job:
        dtype = job.process.train.dtype
        base["model_kwargs"] = {"match_target_res": job.process.model.model_kwargs.match_target_res}
        if not params.model_path:
            base |= _weights_of(job)
    base |= config.get("model", {})
    if params.model_path:
        base["name_or_path"] = params.model_path
    if params.low_noise_model_path:
        base["low_noise_name_or_path"] = params.low_noise_model_path
    return {
        "device": config.get("device"),
        "datasets": [{"folder_path": "dataset", "num_frames": preset["datasets"][0].get("num_frames")}],
        "network": preset["network"],
        "train": {"dtype": dtype} | config.get("train", {}),
        "model": base,
    }


def _weights_of(job: JobSettings) -> dict[str, Any]:
    return job.process.model.model_dump(include=set(_PARAM_BY_WEIGHTS_KEY))


def _choose_distilled(model: Model, params: GenerateParams, process: ProcessConfig) -> Distilled | None:
    is_available = distilled_source(model, process.model) is not None
    if params.distilled and not is_available:
        distilled = param_name("params.distilled")
        if model.distilled is None:
            raise _invalid(f"{distilled} is set, but {model.key} has no distilled sibling. Remove it.")
        raise _invalid(
            f"{distilled} is set, but the stock {model.distilled.title} lacks what these base weights have learned. "
            f"Remove it, or name a distilled copy in {_PARAM_BY_WEIGHTS_KEY['distilled_name_or_path']}."
        )
    return model.distilled if is_available and params.distilled is not False else None


def _require_known_weights(job: JobSettings, params: GenerateParams, *, uses_distilled: bool) -> None:
    """Raise if the job took weights from a web link, which its records do not keep, and the request has no other."""
    given = params.config.model.model_dump() if params.config else {}
    given["low_noise_name_or_path"] = params.low_noise_model_path
    for key in job.withheld:
        is_needed = uses_distilled or key != "distilled_name_or_path"
        if is_needed and not given.get(key):
            param = param_name(_PARAM_BY_WEIGHTS_KEY.get(key, "params.model_path"))
            raise _invalid(
                "The job was trained on weights from a link. The link was not stored, because it may hold a secret. "
                f"Give it again as {param}."
            )


def _other_base_warnings(trained: Mapping[str, JobSettings]) -> list[str]:
    first, *others = trained
    return [
        f"{name} was trained on other base weights than {first}, whose weights are used."
        for name in others
        if _weights_of(trained[name]) != _weights_of(trained[first])
    ]


def _trigger_word(params: GenerateParams, trained: Mapping[str, JobSettings]) -> str | None:
    if not trained:
        return None
    words = {job.process.prompt_trigger for job in trained.values()} - {""}
    has_placeholder = any(fill_trigger(prompt.prompt, "") != prompt.prompt for prompt in params.prompts)
    if len(words) > 1 and has_placeholder:
        raise _invalid("The jobs have different trigger words, so [trigger] is unclear. Write the words in its place.")
    return min(words, default="")


def _defaults(model: Model, job: JobSettings | None, distilled: Distilled | None, job_id: str) -> PictureDefaults:
    preset, full = _preset(model.key)
    area = full["width"] * full["height"]
    clip = {"num_frames": 1, "fps": 16} | preset["sample"]
    if job:
        area = min(area, max(job.process.datasets[0].resolution) ** 2)
        clip |= job.process.sample.model_dump(include={"num_frames", "fps"})
    if model.starts_from_picture and clip["num_frames"] == 1:
        clip["num_frames"] = preset["sample"]["num_frames"]
    return PictureDefaults(
        area=area,
        aspect=full["width"] / full["height"],
        num_frames=clip["num_frames"] if model.kind == "video" else 1,
        fps=clip["fps"],
        sample_steps=distilled.steps if distilled else full["sample_steps"],
        guidance_scale=distilled.guidance if distilled else full["guidance_scale"],
        seed=int.from_bytes(hashlib.sha256(job_id.encode()).digest()[:4]),
    )


def _check_allowed_paths(settings: Settings, checked: CheckedGeneration) -> None:
    """Raise if an input is outside the folders that the operator allows, or is another caller's.

    A job's stored weights are checked like a request's, because a caller can write the store.
    """
    base = checked.process.model
    controls = [source for source in checked.params.controls if not (is_data_uri(source) or is_link(source))]
    inputs = {
        "model": base.model_dump(),
        "name_or_path": list(file_sources(checked.model, base).values()),  # one may be found by the other's name
        "loras": [file.source for file in checked.lora_files],
        "ctrl_img": list(map(absolute_source, controls)),
    }
    allowed_paths.require_allowed_paths(settings, inputs)
    if settings.serverless:
        allowed_paths.require_apart_from(private_folders(settings), inputs)


def _check_prompts(model: Model, params: GenerateParams) -> None:
    num_frames = param_name("num_frames")
    control = param_name("ctrl_img")
    for number, prompt in enumerate(params.prompts, 1):
        count = len(prompt.controls)
        frames = prompt.num_frames or params.num_frames
        problem = None
        if model.kind != "video" and (frames or 1) > 1:
            problem = f"makes still pictures, so remove {num_frames}"
        elif model.starts_from_picture:
            if count != 1:
                problem = f"makes a video that starts from a picture, so give the prompt exactly one {control}"
            elif frames and model.spec.latent.fit_frames(frames) == 1:
                problem = f"makes a video, so set {num_frames} higher, such as to 33"
        elif model.needs_controls and not count:
            problem = f"edits an image, so give the prompt a {control}"
        elif count > model.max_controls:
            limit = f"{model.max_controls} {control} at most" if model.max_controls else f"no {control}"
            problem = f"takes {limit}, so remove {count - model.max_controls} from the prompt"
        if problem:
            raise _invalid(f"Prompt {number} cannot be generated: {model.key} {problem}.")


def _check_filled_lengths(params: GenerateParams, trigger_word: str) -> None:
    """Raise if the trigger word makes a text too long. A caller can write a job's settings, and so choose that word."""
    texts = [params.neg, *(text for prompt in params.prompts for text in (prompt.prompt, prompt.neg))]
    if any(len(fill_trigger(text, trigger_word)) > MAX_TEXT for text in texts if text):
        raise _invalid(f"With the job's trigger word in it, a prompt has over {MAX_TEXT:,} characters. Shorten it.")


def _invalid(message: str) -> JobError:
    return JobError("invalid_request", message)
