"""The request schema. Nothing is loaded for a request that does not pass it."""

import contextlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX
from lorapod.core.validation import (
    BatchSize,
    Count,
    CountFromZero,
    Frames,
    Holdout,
    NullIsUnset,
    Number,
    Paths,
    PathText,
    Positive,
    Rank,
    Resolutions,
    Seed,
    Side,
    Text,
    dotted,
    explained,
    is_oversized,
    nearest,
    sentence,
    shown,
)
from lorapod.models import DEFAULT_MODEL, MODELS, Model

Action = Literal["train", "list_models", "status", "check_cache", "cleanup", "prefetch", "inspect", "plan"]

# Names from other trainers, too far from ours for a spelling match.
_SYNONYMS = {
    "lr": "learning_rate",
    "rank": "lora_rank",
    "linear": "lora_rank",
    "network_dim": "lora_rank",
    "alpha": "lora_alpha",
    "linear_alpha": "lora_alpha",
    "network_alpha": "lora_alpha",
    "epochs": "steps",
    "folder_path": "dataset_path",
    "images": "dataset_path",
    "dataset_url": "dataset_path",
    "instance_prompt": "default_caption",
    "prompts": "sample_prompts",
    "size": "resolution",
    "timeout": "max_seconds",
    "budget": "max_cost_usd",
}
_SOURCE = "the path of a folder or archive, or an http(s)://, s3:// or hf:// link"
_JSON_PARAMS = ("dataset_files", "resolution", "control_path", "sample_prompts", "validation", "config")


class _Strict(NullIsUnset):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class SamplePrompt(_Strict):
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
    sample_steps: Count | None = None
    num_frames: Frames | None = None
    fps: Positive | None = None
    network_multiplier: Number | None = None


class ValidationOptions(_Strict):
    holdout: Holdout | None = None
    every: Count | None = None
    patience: CountFromZero | None = None


_Prompt = Annotated[SamplePrompt, BeforeValidator(lambda v: {"prompt": v} if isinstance(v, str) else v)]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]


def _param(meaning: str, expected: str) -> Any:
    """`meaning` is for the docs, and `expected` finishes the sentence "params.x must be ..."."""
    return Field(default=None, title=meaning, description=expected)


class Params(_Strict):
    model: str | None = _param("Counts when the request's own model is absent", 'a model key such as "flux_dev"')
    name: _Name | None = _param(
        "Of the job and its files. By default it follows the job id, so that a retry finds its own checkpoints",
        'up to 128 letters, digits, ".", "_" and "-", starting with a letter or digit',
    )
    dataset_path: PathText | None = _param("What to learn from. Default <workspace>/dataset", _SOURCE)
    dataset_files: dict[PathText, str] | None = _param(
        "A small dataset inline, in place of dataset_path", "an object of file names and their content in base64"
    )
    control_path: Paths | None = _param("The edit models' 'before' pictures", f"{_SOURCE}, or a list of up to three")
    mask_path: PathText | None = _param("Masks that weight the loss: white is learned", _SOURCE)
    alpha_mask: bool | None = _param("Take each picture's alpha channel as its mask", "true or false")
    caption: Literal["files", "missing", "all"] | None = _param(
        "Whether to write the captions that are missing, or all. By default only files are read",
        '"files", "missing" or "all"',
    )
    skip_bad_files: bool | None = _param(
        "Leave out unreadable files. By default one fails the job before it costs anything", "true or false"
    )
    output_path: PathText | None = _param(
        "The trainer writes to <output_path>/<name>/. Default <workspace>/output", "the path of a folder"
    )
    store: PathText | None = _param(
        "Where results and checkpoints outlive the worker",
        "s3://bucket/prefix, hf://owner/repo or the path of a folder",
    )
    max_seconds: Positive | None = _param(
        "Each attempt saves and returns before this", "a number of seconds above 0, such as 3600"
    )
    max_cost_usd: Positive | None = _param(
        "The job saves and returns before all its attempts have cost this", "a number of dollars above 0, such as 2.50"
    )
    usd_per_hour: Positive | None = _param(
        "The price to count with if the worker cannot find its own", "a number of dollars above 0, such as 4.18"
    )
    model_path: PathText | None = _param(
        "Weights of the same architecture, in place of the stock ones", "the path of a diffusers folder, or a Hub repo"
    )
    steps: Count | None = _param("Training steps", "a whole number from 1 to 100,000,000, such as 2000")
    batch_size: BatchSize | None = _param("Items in a step", "a whole number from 1 to 1024")
    learning_rate: Positive | None = _param("The optimiser's", "a number above 0, such as 1e-4")
    lora_rank: Rank | None = _param("The LoRA's size", "a whole number from 1 to 1024, such as 16")
    lora_alpha: Positive | None = _param(
        "Default: the rank. Another value gets a warning, as ostris/ai-toolkit would ignore it",
        "a number above 0, such as 16",
    )
    save_every: Count | None = _param("Steps between saves", "a whole number of steps from 1 up, such as 250")
    num_frames: Frames | None = _param(
        "Frames from each clip, for Wan. Default 1: stills only", "a whole number from 1 to 1001, such as 81"
    )
    seed: Seed | None = _param(
        "Decides the LoRA's start, the order and the noise. Default 42", "a whole number from 0 to 4294967295"
    )
    trigger_word: Text | None = _param("Goes in front of each caption that lacks it", "text of up to 10,000 characters")
    default_caption: Text | None = _param("For items that have none", "text of up to 10,000 characters")
    resolution: Resolutions | None = _param(
        "Every picture is trained at each", "a number of pixels from 32 to 8192, or a list of them"
    )
    sample_every: Count | None = _param("Steps between previews", "a whole number of steps from 1 up, such as 500")
    sample_prompts: Annotated[list[_Prompt], Field(max_length=100)] | None = _param(
        "The previews. An empty list turns them off",
        "a list of up to 100 prompts, each a string or an object with a prompt",
    )
    validation: bool | ValidationOptions | None = _param(
        "Holds some items out, returns the best checkpoint and stops early. Off by default",
        "true, or an object with any of holdout (a share up to 0.5, or a number of items), every (steps) and "
        "patience (validations without a gain, or 0 never to stop)",
    )
    gpu: Text | None = _param(
        "For plan only: a card that need not be here", 'the name of a card, such as "H100" or "RTX 4090"'
    )
    gpu_count: Annotated[Count, Field(le=64)] | None = _param("For plan only: how many", "a whole number from 1 to 64")
    config: dict[str, Any] | None = _param(
        "Merged over the preset", "an object with keys of the job file's process block"
    )


class Request(_Strict):
    action: Action = "train"
    model: str | None = None
    params: Params = Params()

    @property
    def named_model(self) -> str | None:
        return self.model if self.model is not None else self.params.model

    @property
    def model_key(self) -> str:
        return self.named_model if self.named_model is not None else DEFAULT_MODEL

    def known_model(self) -> Model:
        if self.model_key not in MODELS:
            raise JobError(
                "invalid_request",
                f"model {shown(self.model_key)} is unknown: use {nearest(self.model_key, MODELS)}, or "
                f"another of {', '.join(MODELS)}.",
            )
        return MODELS[self.model_key]


def parse_request(data: Any, forced: Mapping[str, str]) -> Request:
    """Check a request's `input`, with the operator's `forced` params on top."""
    if not isinstance(data, dict):
        raise JobError("invalid_request", 'input must be an object, such as {"action": "list_models"}.')
    if is_oversized(data):
        raise JobError("invalid_request", "input is too large or too deeply nested: send only what the job needs.")
    params = {} if data.get("params") is None else data["params"]
    forced = forced if data.get("action") in (None, "train", "inspect", "plan") else {}
    if isinstance(params, dict):
        params = {**params, **{key: _forced_value(key, text) for key, text in forced.items()}}
        if "model" in forced:
            data = {**data, "model": forced["model"]}
    try:
        request = Request.model_validate({**data, "params": params})
    except ValidationError as error:
        raise explained(error, lambda problem: _explain(problem, forced)) from None
    if request.action == "train" and (request.params.gpu or request.params.gpu_count):
        raise JobError(
            "invalid_request",
            "params.gpu and gpu_count are for the plan action, as train uses the worker's cards: remove them.",
        )
    return request


def _forced_value(key: str, text: str) -> Any:
    if key in _JSON_PARAMS:
        with contextlib.suppress(ValueError, RecursionError):
            if not is_oversized(value := json.loads(text)):
                return value
    return text


def _label(param: str, forced: Mapping[str, str]) -> str:
    return f"The worker's {PARAM_PREFIX}{param.upper()}" if param in forced else f"params.{param[:100]}"


def _explain(problem: Mapping[str, Any], forced: Mapping[str, str]) -> str:
    location, value = problem["loc"], problem["input"]
    key = str(location[-1])[:100] if location else ""
    if location == ("action",):
        return f"action must be one of {', '.join(get_args(Action))}, not {shown(value)}."
    if location[:2] == ("params", "validation"):  # each member of its union has a complaint
        return f"{_label('validation', forced)} must be {Params.model_fields['validation'].description}."
    if problem["type"] == "extra_forbidden":
        if len(location) == 1:
            if key in Params.model_fields or key in _SYNONYMS:
                return f"{key} is beside params: move it inside, as params.{_SYNONYMS.get(key, key)}."
            return f"{key} is not a request field: did you mean {nearest(key, Request.model_fields)}?"
        if len(location) == 2:
            if "token" in key.lower() or "key" in key.lower():
                return f"{_label(key, forced)} is not a param: set tokens and keys in the worker's environment."
            meant = _SYNONYMS.get(key.lower()) or nearest(key, Params.model_fields)
            return f"{_label(key, forced)} is not a param: did you mean {meant}?"
        meant = nearest(key, SamplePrompt.model_fields)
        return f"{dotted(location[:-1])}.{key} is not a prompt option: did you mean {meant}?"
    if 2 <= len(location) <= 3 and location[1] in Params.model_fields:
        expected = Params.model_fields[location[1]].description
        return f"{_label(location[1], forced)} must be {expected}, not {shown(value)}."
    return sentence(dotted(location) or "input", problem)
