"""Parsing a request to generate pictures, or to quote that."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from lorapod.config.generate_params import (
    MAX_PICTURES,
    GenerateConfig,
    GenerateParams,
    GeneratePrompt,
    LoraEntry,
    ModelSection,
    SentJob,
    TrainSection,
)
from lorapod.config.key_places import advice_outside_request
from lorapod.config.request import Params, require_bounded_object, with_forced_params
from lorapod.config.request_fields import Strict, must_be
from lorapod.config.supported_models import require_supported_request
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import (
    describe_problem,
    explain_validation_error,
    field_path,
    format_value,
    require_valid_unicode,
)

# The operator's other forced params, such as `seed` and `num_frames`, are about training.
_FORCED_PARAMS = (
    *("model", "model_path", "low_noise_model_path", "store", "output_path", "allow_public_store"),
    *("max_seconds", "max_cost_usd", "usd_per_hour"),
)
_TRAINING_PARAMS = Params.model_fields.keys() - GenerateParams.model_fields.keys()
_SYNONYMS = {
    "prompt": "prompts",
    "sample_prompts": "prompts",
    "negative_prompt": "neg",
    "num_inference_steps": "sample_steps",
    "steps": "sample_steps (denoising steps) or step (a job's save)",
    "cfg": "guidance_scale",
    "from_lora": "loras",
    "lora_scale": "strength",
    "network_multiplier": "strength",
    "num_images": "seed, which takes a list",
    "resolution": "width and height",
    "size": "width and height",
}
# The schema of the object that holds a key, by the name of that object.
_SECTIONS: dict[str | int, type[BaseModel]] = {
    "prompts": GeneratePrompt,
    "loras": LoraEntry,
    "job": SentJob,
    "config": GenerateConfig,
    "train": TrainSection,
    "model": ModelSection,
}


class GenerateRequest(Strict):
    action: Literal["generate", "plan"] = "generate"
    model: str | None = None
    params: GenerateParams

    @property
    def named_model(self) -> str | None:
        """The model key that the caller gave, if any."""
        return self.model if self.model is not None else self.params.model


def is_about_generating(data: Any) -> bool:
    """Tell whether a request's `input` is for `generate`, or for a `plan` of it.

    Beside a param that only `train` has, `prompts` is more likely a mistake for `sample_prompts`.
    """
    if not isinstance(data, dict):
        return False
    params = data.get("params")
    given = {key for key, value in params.items() if value is not None} if isinstance(params, dict) else set()
    is_quote = data.get("action") == "plan" and "prompts" in given and not given & _TRAINING_PARAMS
    return is_quote or data.get("action") == "generate"


def parse_generate_request(data: Any, forced: Mapping[str, str]) -> GenerateRequest:
    """Check a request's `input`. Those of the operator's `forced` params that apply override the caller's."""
    require_bounded_object(data)
    forced = {param: text for param, text in forced.items() if param in _FORCED_PARAMS}
    data = with_forced_params(data, forced)
    require_supported_request(data)
    require_valid_unicode(data)
    try:
        request = GenerateRequest.model_validate(data)
    except ValidationError as error:
        raise explain_validation_error(error, lambda problem: _explain(problem, forced)) from None
    problem = _combination_problem(request)
    if problem:
        raise JobError("invalid_request", problem)
    return request


def _combination_problem(request: GenerateRequest) -> str | None:
    params = request.params
    name, loras, step, strength = (param_name(f"params.{key}") for key in ("name", "loras", "step", "strength"))
    if params.name and params.loras:
        return (
            f"{name} and {loras} are both set. To use the job with other LoRAs, remove {name} and add "
            f'{{"name": "{params.name}"}} to params.loras.'
        )
    if params.step and not any(entry.name for entry in params.entries):
        return f"{step} chooses among a job's saves. Set {name}, or name a job in params.loras."
    if params.strength and not params.entries:
        return f"{strength} is set, but there is no LoRA. Set {name} or {loras}, or remove {strength}."
    if params.gpu and request.action != "plan":
        return "params.gpu is only for the plan action. Remove it, as generate uses the worker's GPU."
    seeds = sum(1 if prompt.seed is not None else len(params.seed or [0]) for prompt in params.prompts)
    count = seeds * len(params.strength or [1]) * len(params.step or [0])
    if count > MAX_PICTURES:
        return (
            f"The request asks for {count:,} pictures, one for each prompt, strength, step and seed. The limit is "
            f"{MAX_PICTURES}, so split it into several requests."
        )
    return None


def _explain(problem: Mapping[str, Any], forced: Mapping[str, str]) -> str:
    """Turn one of pydantic's errors into a sentence that names the field and the fix."""
    location = problem["loc"]
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(location)
    is_list_of_objects = len(location) > 2 and location[1] in _SECTIONS
    if len(location) < 2 or is_list_of_objects:
        return describe_problem(field_path(location) or "input", problem)
    param = location[1]
    label = f"The worker's {PARAM_PREFIX}{param.upper()}" if param in forced else param_name(f"params.{param}")
    if problem["type"] == "missing":
        return f"{label} is missing. Set it to {must_be(GenerateParams, param)}."
    return f"{label} must be {must_be(GenerateParams, param)}, not {format_value(problem['input'])}."


def _explain_unknown_key(location: tuple[str | int, ...]) -> str:
    key = str(location[-1])[:100]
    params = GenerateParams.model_fields
    if len(location) == 1:
        if key in params:
            return f"{key} is outside params. Move it to params.{key}."
        advice = advice_outside_request(key) or did_you_mean(key, params, prefix="params.")
        return f"{key} is not a request field. {advice or 'The fields are action, model and params.'}"
    if len(location) == 2:
        return f"params.{key} is not a param of generate. {_advice_for_param(key)}"
    section = next(part for part in reversed(location[:-1]) if isinstance(part, str))
    keys = _SECTIONS[section].model_fields
    advice = did_you_mean(key, keys) or f"The keys are {', '.join(keys)}."
    return f"{field_path(location[:-1])}.{key} is not a key that generate takes. {advice}"


def _advice_for_param(key: str) -> str:
    if key.lower() in _SYNONYMS:
        return f"Did you mean {_SYNONYMS[key.lower()]}?"
    if key in GeneratePrompt.model_fields:
        return f'Put it into a prompt, as in {{"prompt": ..., "{key}": ...}}.'
    for section in ("train", "model"):
        if key in _SECTIONS[section].model_fields:
            return f"Move it to params.config.{section}.{key}."
    if key in _TRAINING_PARAMS:
        return "It is only for training, so remove it."
    advice = did_you_mean(key, GenerateParams.model_fields) or advice_outside_request(key)
    return advice or "The params are listed in docs/generate.md."
