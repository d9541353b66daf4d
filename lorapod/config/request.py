"""The request schema. A request is checked against it before anything is loaded."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError

from lorapod.config.concepts import JOB_FILE_KEYS, Concept, Concepts
from lorapod.config.json_text import parse_json
from lorapod.config.key_places import advice_outside_request, job_file_places
from lorapod.config.link_lists import SourceOrLinks
from lorapod.config.metadata import Metadata, metadata_param
from lorapod.config.request_fields import JobName, Strict, must_be, text_to_prompt
from lorapod.config.request_fields import optional_param as _param
from lorapod.config.supported_models import find_model, require_supported_request
from lorapod.core.advice import FLAG_BY_PARAM, key_or_label, option_name
from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import (
    MAX_PROMPTS,
    BatchSize,
    Count,
    CountFromZero,
    Fps,
    Frames,
    Holdout,
    Number,
    Paths,
    PathText,
    Positive,
    Rank,
    Resolutions,
    SampleSteps,
    Seconds,
    Seed,
    Side,
    Text,
    as_list,
    describe_problem,
    explain_validation_error,
    field_path,
    format_value,
    is_oversized,
    require_valid_unicode,
)
from lorapod.models import DEFAULT_MODEL, Model

Action = Literal[
    "train", "list_models", "status", "check_cache", "cleanup", "prefetch", "inspect", "plan", "generate", "caption",
    "delete",
]  # fmt: skip

# Other trainers' names for lorapod's params. They differ too much for a spelling match to find them.
_SYNONYMS = {
    "lr": "learning_rate",
    "rank": "lora_rank",
    "linear": "lora_rank",
    "network_dim": "lora_rank",
    "alpha": "lora_alpha",
    "linear_alpha": "lora_alpha",
    "network_alpha": "lora_alpha",
    "algo": "network_type",
    "network_weights": "from_lora",
    "init_lora": "from_lora",
    "epochs": "steps",
    "max_steps": "steps",
    "num_steps": "steps",
    "max_train_steps": "steps",
    "dataset": "dataset_path",
    "model_name": "model",
    "folder_path": "dataset_path",
    "images": "dataset_path",
    "concepts": "datasets",
    "dataset_url": "dataset_path",
    "instance_prompt": "default_caption",
    "prompts": "sample_prompts",
    "size": "resolution",
    "timeout": "max_seconds",
    "budget": "max_cost_usd",
}
_PLAN_PARAMS = ("gpu", "gpu_count")  # the runpod block has keys of the same names
_SECRET_NAME = re.compile(r"(token|key|key_?id|secret)$", re.IGNORECASE)
_SOURCE = "the path of a folder or archive, or an http(s)://, s3:// or hf:// link"
# The params whose LORAPOD_PARAM_<KEY> variable may hold JSON.
_JSON_PARAMS = (
    *("dataset_files", "datasets", "resolution", "control_path", "sample_prompts", "validation", "config"),
    "from_lora",
)
# A forced param, and the caller's params that it replaces too, because they would add other pictures.
_ALSO_REPLACED = {"dataset_path": ("datasets",), "datasets": ("dataset_path", "dataset_files")}
_CONCEPT_SYNONYMS = {spelling: key for key, spelling in JOB_FILE_KEYS.items()} | {"dataset_path": "path"}
# The actions that take train's params. None stands for the default action.
_ACTIONS_WITH_FORCED_PARAMS = (None, "train", "inspect", "plan", "caption")


class SamplePrompt(Strict):
    """A preview's prompt, and the settings in which it differs from the other previews."""

    prompt: Text
    ctrl_img: PathText | None = None
    ctrl_img_1: PathText | None = None
    ctrl_img_2: PathText | None = None
    ctrl_img_3: PathText | None = None
    neg: Text | None = None
    width: Side | None = None
    height: Side | None = None
    seed: Seed | None = None
    guidance_scale: Number | None = None
    sample_steps: SampleSteps | None = None
    num_frames: Frames | None = None
    fps: Fps | None = None
    network_multiplier: Number | None = None


class ValidationOptions(Strict):
    """How many items are kept out of training, how often they are checked, and when the job may stop early."""

    holdout: Holdout | None = None
    every: Count | None = None
    patience: CountFromZero | None = None


_Prompt = Annotated[SamplePrompt, BeforeValidator(text_to_prompt)]


class Params(Strict):
    """A request's `params`. `python -m tools.docs` writes the table in docs/requests.md from these fields."""

    model: str | None = _param(
        "The model to train. It is used only if the request has no `model` of its own.",
        'a model key such as "flux_dev"',
    )
    name: JobName | None = _param(
        "The name of the job and its files. By default it comes from the job id, so a retry finds its checkpoints.",
        'up to 128 letters, digits, ".", "_" and "-", starting with a letter or digit',
    )
    dataset_path: SourceOrLinks | None = _param(
        "The images or clips to train on. Default: `<workspace>/dataset`.",
        f"{_SOURCE}, or a list of up to 10,000 http(s):// links",
    )
    dataset_files: dict[PathText, str] | None = _param(
        "A small dataset sent inside the request, instead of `dataset_path`.",
        "an object of file names and their content in base64",
    )
    datasets: Concepts | None = _param(
        "[Several concepts](datasets.md#several-concepts), and regularisation pictures. They are added to "
        "`dataset_path`, if it is set.",
        "a list of up to 1,000 sources, or of objects with a path and any of trigger_word, default_caption, repeats, "
        "is_reg, control_path and mask_path",
    )
    control_path: Paths | None = _param(
        'For edit models: the control ("before") images.', f"{_SOURCE}, or a list of up to three"
    )
    mask_path: PathText | None = _param("Masks for the images. White areas are learned, black areas are not.", _SOURCE)
    alpha_mask: bool | None = _param("Use each image's alpha channel as its mask.", "true or false")
    caption: Literal["files", "missing", "all"] | None = _param(
        "`files` (the default) reads your captions. `missing` generates those that are missing, and `all` every one.",
        '"files", "missing" or "all"',
    )
    caption_for: Literal["subject", "style"] | None = _param(
        "What the LoRA is to learn, which [automatic captions](datasets.md#automatic-captions) leave unsaid. "
        "Default: `subject`.",
        '"subject" or "style"',
    )
    skip_bad_files: bool | None = _param(
        "Leave out files that cannot be read. By default, one such file fails the job before training starts.",
        "true or false",
    )
    output_path: PathText | None = _param(
        "The trainer writes to `<output_path>/<name>/` on the worker. Default: `<workspace>/output`.",
        "the path of a folder",
    )
    store: PathText | None = _param(
        "Where results and checkpoints are kept after the worker is gone.",
        "s3://bucket/prefix, hf://owner/repo or the path of a folder",
    )
    allow_public_store: bool | None = _param(
        "Accept a store that anyone can read. The report in it shows your training images. Off by default.",
        "true or false",
    )
    max_seconds: Seconds | None = _param(
        "The time limit of each attempt. The job saves and returns before the time is up.",
        "a number of seconds above 0, such as 3600",
    )
    max_cost_usd: Positive | None = _param(
        "The spending cap for all attempts together. The job saves and returns before it reaches the cap.",
        "a number of dollars above 0, such as 2.50",
    )
    usd_per_hour: Positive | None = _param(
        "The worker's hourly price. It is used only if the worker cannot look its price up.",
        "a number of dollars above 0, such as 4.18",
    )
    model_path: PathText | None = _param(
        "Your own base weights, instead of the stock ones. They must have the same architecture.",
        "a diffusers folder, a Hub repo, or one .safetensors file as a path, a link or owner/repo/file",
    )
    low_noise_model_path: PathText | None = _param(
        "For Wan 2.2: the low-noise expert's weights. `model_path` then gives the high-noise expert.",
        "one .safetensors file as a path, a link or owner/repo/file, a diffusers folder, or a Hub repo",
    )
    from_lora: Annotated[list[PathText], Field(max_length=2), BeforeValidator(as_list)] | None = _param(
        "A LoRA or LoKr to [start from](job-file.md#starting-from-a-lora), which any common trainer may have written. "
        "The job takes its kind and rank.",
        "a .safetensors file as a path, a Hub file or an http(s)://, s3:// or hf:// link, or a list of two for Wan 2.2",
    )
    steps: Count | None = _param(
        "The total number of training steps.", "a whole number from 1 to 100,000,000, such as 2000"
    )
    batch_size: BatchSize | None = _param("The number of images or clips in one step.", "a whole number from 1 to 1024")
    learning_rate: Positive | None = _param(
        "How far each step changes the LoRA's weights.", "a number above 0, such as 1e-4"
    )
    network_type: Literal["lora", "lokr"] | None = _param(
        "The kind of adapter: `lora` (the default) or [`lokr`](training-advice.md#lora-or-lokr). "
        "A LoKr has factor 16 unless `config` sets one, and full rank unless you give `lora_rank`.",
        '"lora" or "lokr"',
    )
    lora_rank: Rank | None = _param(
        "The LoRA's rank. A higher rank can learn more detail, and makes a larger file. "
        "With `from_lora`, the default and the minimum are that file's rank.",
        "a whole number from 1 to 1024, such as 16",
    )
    lora_alpha: Positive | None = _param(
        "The LoRA trains at a scale of alpha / rank. Default: the rank. "
        "Any other value gets a warning, because ostris/ai-toolkit would ignore it.",
        "a number above 0, such as 16",
    )
    save_every: Count | None = _param(
        "The number of steps between saves. Alone, it also [sets the previews' steps](saves.md#when-a-job-saves).",
        "a whole number above 0, such as 250",
    )
    num_frames: Frames | None = _param(
        "For Wan: the number of frames taken from each clip. The default, 1, trains on images only. For "
        "image-to-video, and for a dataset that is one video, it is 33.",
        "a whole number from 1 to 1001, such as 81",
    )
    seed: Seed | None = _param(
        "The seed for the LoRA's initial weights, the order of the data and the noise. Default: 42.",
        "a whole number from 0 to 4294967295",
    )
    trigger_word: Text | None = _param(
        "The word that calls up your subject in a prompt. It is put in front of each caption that lacks it.",
        "text of up to 10,000 characters",
    )
    default_caption: Text | None = _param("The caption of items that have none.", "text of up to 10,000 characters")
    resolution: Resolutions | None = _param(
        "The training resolution. With a list, every image is trained at each resolution in it.",
        "a number of pixels from 32 to 8192, or a list of them",
    )
    sample_every: Count | None = _param(
        "The number of steps between previews. Alone, it also sets `save_every`.", "a whole number above 0, such as 500"
    )
    sample_prompts: Annotated[list[_Prompt], Field(max_length=MAX_PROMPTS)] | None = _param(
        "The prompts of the previews. An empty list turns previews off.",
        "a list of up to 100 prompts, each a string or an object with a prompt",
    )
    validation: bool | ValidationOptions | None = _param(
        "Keep some items out of training, to choose the best checkpoint and to stop early. Off by default.",
        "true, or an object with any of holdout (a share up to 0.5, or a number of items), every (steps) and "
        "patience (validations without improvement before the job may stop, where 0 means never)",
    )
    use_discord: bool | None = _param(
        "Send progress and a preview to the webhook in `DISCORD_WEBHOOK_URL`. A deployed worker that has one does so "
        "by default.",
        "true or false",
    )
    metadata: Metadata = metadata_param()
    gpu: Text | None = _param(
        "For `plan` only: the GPU to plan for. The worker need not have it.",
        'the name of a GPU, such as "H100" or "RTX 4090"',
    )
    gpu_count: Annotated[Count, Field(le=64)] | None = _param(
        "For `plan` only: the number of those GPUs.", "a whole number from 1 to 64"
    )
    config: dict[str, Any] | None = _param(
        "Job-file keys that override the model's preset.", "an object with keys of the job file's process block"
    )


def valid_values(param: str) -> str:
    """Return the words that say what a param must be, such as "true or false"."""
    return must_be(Params, param)


class Request(Strict):
    action: Action = "train"
    model: str | None = None
    params: Params = Params()

    @property
    def named_model(self) -> str | None:
        """The model key that the caller gave, if any."""
        return self.model if self.model is not None else self.params.model

    @property
    def model_key(self) -> str:
        return self.named_model if self.named_model is not None else DEFAULT_MODEL

    def known_model(self) -> Model:
        """Return the requested model, or raise if there is no such model."""
        return find_model(self.model_key)


def require_bounded_object(data: Any) -> None:
    """Raise unless a request's `input` is an object that is small enough to be checked."""
    if not isinstance(data, dict):
        raise JobError("invalid_request", 'input must be an object, such as {"action": "list_models"}.')
    if is_oversized(data):
        raise JobError("invalid_request", "input is too large or too deeply nested. Send only what the job needs.")


def parse_request(data: Any, forced: Mapping[str, str]) -> Request:
    """Check a request's `input`. The `forced` params, which the operator sets, override the caller's.

    A request that is about generating has its own parser, `parse_generate_request`.
    """
    require_bounded_object(data)
    if data.get("action") == "generate":
        raise JobError("invalid_request", "This is a generate request, and not a job. Run it with `lorapod generate`.")
    if data.get("action") == "delete":  # A forced name would make every request delete that one job.
        forced = {param: value for param, value in forced.items() if param in ("store", "output_path")}
    elif data.get("action") not in _ACTIONS_WITH_FORCED_PARAMS:
        forced = {}
    data = with_forced_params(data, forced)
    if data.get("action") in _ACTIONS_WITH_FORCED_PARAMS:  # check_cache and prefetch report an unknown model
        require_supported_request(data)
    require_valid_unicode(data)
    try:
        request = Request.model_validate(data)
    except ValidationError as error:
        raise explain_validation_error(error, lambda problem: _explain(problem, forced)) from None
    if request.action == "train" and (request.params.gpu or request.params.gpu_count):
        raise JobError(
            "invalid_request",
            "params.gpu and gpu_count are only for the plan action. Remove them, as train uses the worker's GPUs. For "
            "a pod, move them to runpod.gpu and runpod.gpu_count.",
        )
    return request


def with_forced_params(data: dict[str, Any], forced: Mapping[str, str]) -> dict[str, Any]:
    """Return a request's `input` with the operator's params laid over the caller's."""
    params = data.get("params")
    if params is None:
        params = {}
    if not isinstance(params, dict):
        return data  # the schema will refuse it
    overrides = {param: _parse_forced_value(param, text) for param, text in forced.items() if param != "metadata"}
    replaced = {other for param in forced for other in _ALSO_REPLACED.get(param, ())}
    kept = {param: value for param, value in params.items() if param not in replaced}
    merged = {**data, "params": kept | overrides}
    if "model" in forced:
        merged["model"] = forced["model"]
    return merged


def _parse_forced_value(param: str, text: str) -> Any:
    """Read an environment variable's text as JSON if the param takes JSON. Any other text stays as it is."""
    if param in _JSON_PARAMS:
        try:
            with contextlib.suppress(ValueError, RecursionError):
                value = parse_json(text, param)
                if not is_oversized(value):
                    return value
        except JobError as error:
            raise JobError(error.code, f"In the worker's {PARAM_PREFIX}{param.upper()}, {error}") from None
    return text


def _param_label(param: str, forced: Mapping[str, str]) -> str:
    """Name a param as it was set: in the worker's environment, in the request or with a flag."""
    if param in forced:
        return f"The worker's {PARAM_PREFIX}{param.upper()}"
    return option_name(f"params.{param[:100]}", FLAG_BY_PARAM.get(param))


def _explain(problem: Mapping[str, Any], forced: Mapping[str, str]) -> str:
    """Turn one of pydantic's errors into a sentence that names the field and the fix."""
    location = problem["loc"]
    value = problem["input"]
    if location == ("action",):
        return f"action must be one of {', '.join(get_args(Action))}, not {format_value(value)}."
    if location[:2] == ("params", "validation"):
        # Each member of its union reports an error. They all get the same sentence, which is then shown once.
        return f"{_param_label('validation', forced)} must be {valid_values('validation')}."
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(location, forced)
    if location in (("model",), ("params", "model")) and isinstance(value, dict):
        return f"{field_path(location)} must be {valid_values('model')}. Move a job file's keys to params.config.model."
    if location[:2] == ("params", "datasets") and location[2:] and problem["type"] != "model_type":
        return describe_problem(key_or_label(field_path(location)), problem)
    if 2 <= len(location) <= 3 and location[1] in Params.model_fields:
        param = location[1]
        return f"{_param_label(param, forced)} must be {valid_values(param)}, not {format_value(value)}."
    field = field_path(location) or "input"
    if len(location) > 3 and location[1] == "sample_prompts":
        return describe_problem(option_name(field, FLAG_BY_PARAM["sample_prompts"]), problem)
    return describe_problem(key_or_label(field), problem)


def advice_for_misplaced(key: str) -> str:
    """Return the sentence that says where in a request a key belongs, or "" if it is known nowhere."""
    if key in Request.model_fields:
        return "Move it to the top level of the request."
    if key in Params.model_fields and key not in _PLAN_PARAMS:
        return f"Move it to {key_or_label(f'params.{key}')}."
    if key.lower() in _SYNONYMS:
        return f"Use {key_or_label(f'params.{_SYNONYMS[key.lower()]}')} instead."
    places = [key_or_label(f"params.config.{place}") for place in job_file_places(key)]
    if places:
        return f"Move it to {' or '.join(places)}."
    return advice_outside_request(key)


def _explain_unknown_key(location: tuple[str | int, ...], forced: Mapping[str, str]) -> str:
    """Suggest the key that was meant. The location's depth tells a request field, a param and a prompt option apart."""
    key = str(location[-1])[:100]
    if len(location) == 1:
        return _explain_unknown_field(key)
    if len(location) == 2:
        return f"{_param_label(key, forced)} is not a param. {_advice_for_param(key)}"
    if location[1] == "datasets":
        return f"{field_path(location[:-1])}.{key} is not a key of a dataset. {_advice_for_concept_key(key)}"
    options = SamplePrompt.model_fields
    if " " in key:  # YAML reads the words before a colon as a key.
        return f"{field_path(location[:-1])} has a colon in its text. Put the prompt in quotes."
    advice = did_you_mean(key, options) or f"The options are {', '.join(options)}."
    return f"{field_path(location[:-1])}.{key} is not a prompt option. {advice}"


def _advice_for_concept_key(key: str) -> str:
    if key in _CONCEPT_SYNONYMS:
        return f"Did you mean {_CONCEPT_SYNONYMS[key]}?"
    if f"datasets[0].{key}" in job_file_places(key):
        return f"Move it to params.config.datasets[0].{key}."
    return did_you_mean(key, Concept.model_fields) or f"The keys are {', '.join(Concept.model_fields)}."


def _explain_unknown_field(key: str) -> str:
    if key in Params.model_fields or key in _SYNONYMS:
        for_pod = f", or for a pod to runpod.{key}" if key in _PLAN_PARAMS else ""
        return f"{key} is outside params. Move it to params.{_SYNONYMS.get(key, key)}{for_pod}."
    if key == "input":
        return "input is inside input. Move its keys up by one level."
    advice = (
        advice_for_misplaced(key)
        or did_you_mean(key, Request.model_fields)
        or did_you_mean(key, Params.model_fields, prefix="params.")
        or f"The fields are {', '.join(Request.model_fields)}."
    )
    return f"{key} is not a request field. {advice}"


def _advice_for_param(key: str) -> str:
    if key.lower() in _SYNONYMS:
        return f"Did you mean {_SYNONYMS[key.lower()]}?"
    advice = advice_for_misplaced(key) or did_you_mean(key, Params.model_fields)
    if advice:
        return advice
    if _SECRET_NAME.search(key):
        return "Set tokens and keys in the worker's environment."
    return "The params are listed in docs/requests.md."
