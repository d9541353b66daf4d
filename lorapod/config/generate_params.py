"""The params of a `generate` request. `python -m tools.docs` writes the table in docs/generate.md from them."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lorapod.config.metadata import Metadata, metadata_param
from lorapod.config.request import valid_values
from lorapod.config.request_fields import JobName, Strict, optional_param, text_to_prompt
from lorapod.core.urls import scheme_of
from lorapod.core.validation import (
    Count,
    Fps,
    Frames,
    Number,
    PathText,
    Positive,
    SampleSteps,
    Seconds,
    Seed,
    Side,
    Text,
    as_list,
)

MAX_PICTURES = 100  # in one request
MAX_LORAS = 8
CONTROL_KEYS = ("ctrl_img", "ctrl_img_1", "ctrl_img_2", "ctrl_img_3")
_MAX_PATH_LENGTH = 8000
_SCHEMES = (None, "http", "https", "s3", "hf", "store")


def is_data_uri(source: str) -> bool:
    return source[:5].lower() == "data:"


def _check_scheme(source: str) -> str:
    if scheme_of(source) not in _SCHEMES:
        raise ValueError("must be a path, or an http(s)://, s3:// or hf:// link")
    return source


def _check_control(source: str) -> str:
    if is_data_uri(source):
        return source
    if not 0 < len(source) <= _MAX_PATH_LENGTH or "\0" in source:
        raise ValueError("must be a path, a link, or a data URI such as data:image/png;base64,...")
    return _check_scheme(source)


def _text_to_lora(value: object) -> object:
    return {"source": value} if isinstance(value, str) else value


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


_Control = Annotated[str, AfterValidator(_check_control)]
_LoraSource = Annotated[PathText, AfterValidator(_check_scheme)]
_Strength = Annotated[Number, Field(ge=-100, le=100)]
_Guidance = Annotated[Number, Field(ge=0, le=100)]
_Several = Field(min_length=1, max_length=MAX_PICTURES)
_Steps = Annotated[list[Count], _Several, BeforeValidator(as_list), AfterValidator(_distinct)]
_Strengths = Annotated[list[_Strength], _Several, BeforeValidator(as_list), AfterValidator(_distinct)]
_Seeds = Annotated[list[Seed], _Several, BeforeValidator(as_list), AfterValidator(_distinct)]


class GeneratePrompt(Strict):
    """A prompt, and the settings in which it differs from its request."""

    prompt: Text
    ctrl_img: _Control | None = None
    ctrl_img_1: _Control | None = None
    ctrl_img_2: _Control | None = None
    ctrl_img_3: _Control | None = None
    neg: Text | None = None
    width: Side | None = None
    height: Side | None = None
    seed: Seed | None = None
    guidance_scale: _Guidance | None = None
    sample_steps: SampleSteps | None = None
    num_frames: Frames | None = None
    fps: Fps | None = None

    @property
    def controls(self) -> list[str]:
        first = self.ctrl_img_1 or self.ctrl_img
        return [source for source in (first, self.ctrl_img_2, self.ctrl_img_3) if source]


class SentJob(Strict):
    """A job that is not in the worker's store, as a client sends it along."""

    settings: dict[str, Any]  # as in the job's records
    saves: Annotated[dict[Count, dict[str, _LoraSource]], _Several]  # each step's files, by the expert's component


class LoraEntry(Strict):
    """One of `loras`: a file, a pair of files, or a job's save."""

    source: Annotated[list[_LoraSource], Field(min_length=1, max_length=2), BeforeValidator(as_list)] | None = None
    name: JobName | None = None
    step: Count | None = None
    strength: _Strength = 1
    job: SentJob | None = None  # with it, `name` is not looked up in the store

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if (self.source is None) == (self.name is None) or (self.job and self.source):
            raise ValueError("must have either a source, or the name of a job")
        if self.step and self.source:
            raise ValueError("has a step, which only a job has. Remove it, or give the job's name instead of a source")
        return self


class TrainSection(Strict):
    dtype: str | None = None


class ModelSection(Strict):
    """The keys of a job file's `model` that apply. The job file's schema checks their values."""

    quantize: Any = None
    qtype: Any = None
    quantize_te: Any = None
    qtype_te: Any = None
    quantized_matmul: Any = None
    layer_offloading: Any = None
    layer_offloading_transformer_percent: Any = None
    low_vram: Any = None
    extras_name_or_path: Any = None
    distilled_name_or_path: Any = None


class GenerateConfig(Strict):
    device: str | None = None
    train: TrainSection = TrainSection()
    model: ModelSection = ModelSection()


_Prompts = Annotated[
    list[Annotated[GeneratePrompt, BeforeValidator(text_to_prompt)]], _Several, BeforeValidator(as_list)
]
_Lora = Annotated[LoraEntry, BeforeValidator(_text_to_lora)]
_Loras = Annotated[list[_Lora], Field(max_length=MAX_LORAS), BeforeValidator(as_list)]


def _as_in_train(param: str, description: str) -> Any:
    return optional_param(description, valid_values(param))


class GenerateParams(Strict):
    model: str | None = _as_in_train("model", "The model, if the request has no `model` of its own. A job sets it.")
    prompts: _Prompts = Field(
        description="What to generate. `[trigger]` becomes the job's trigger word.",
        json_schema_extra={"must_be": "a list of 1 to 100 prompts, each a string or an object with a prompt"},
    )
    name: JobName | None = _as_in_train("name", "The job whose LoRA is used. It need not have finished.")
    step: _Steps | None = optional_param(
        "The job's saves to compare. Default: the job's `loras`, or the newest save of an unfinished job.",
        "the step of a save, such as 1500, or a list of them",
    )
    loras: _Loras | None = optional_param(
        "LoRAs that are used together, instead of `name`.",
        "a list of up to 8 entries, each a path or link, {source, strength} or {name, step, strength}",
    )
    strength: _Strengths | None = optional_param(
        "The strengths to compare. Each multiplies the strength of every LoRA, and 0 is the base model. Default: 1.",
        "a number from -100 to 100, such as 0.8, or a list of them",
    )
    seed: _Seeds | None = optional_param(
        "The seeds, which all prompts, strengths and steps share. By default one comes from the job id.",
        "a whole number from 0 to 4294967295, or a list of them",
    )
    width: Side | None = optional_param(
        "The width in pixels. It is rounded down to a size that the model takes.", "a whole number from 32 to 8192"
    )
    height: Side | None = optional_param("The height in pixels.", "a whole number from 32 to 8192")
    num_frames: Frames | None = _as_in_train("num_frames", "For Wan: the number of frames. 1 gives a picture.")
    fps: Fps | None = optional_param("A clip's frame rate. Default: 16.", "a number from 0.01 to 240")
    sample_steps: SampleSteps | None = optional_param(
        "The number of denoising steps. Default: the model's.", "a whole number from 1 to 1000"
    )
    guidance_scale: _Guidance | None = optional_param(
        "The guidance scale. Default: the model's.", "a number from 0 to 100, such as 4"
    )
    neg: Text | None = optional_param(
        "The negative prompt, for a model that takes one.", "text of up to 10,000 characters"
    )
    distilled: bool | None = optional_param(
        "For Krea 2: generate on Turbo, as its LoRAs are meant to be used. That is the default, except on a fine-tune.",
        "true or false",
    )
    model_path: PathText | None = _as_in_train("model_path", "Other base weights than the job's or the stock ones.")
    low_noise_model_path: PathText | None = _as_in_train(
        "low_noise_model_path", "For Wan 2.2: the low-noise expert's weights."
    )
    store: PathText | None = _as_in_train("store", "Where jobs are found, and where the pictures go.")
    output_path: PathText | None = _as_in_train(
        "output_path", "The folder that stands in for a store. Default: `<workspace>/output`."
    )
    allow_public_store: bool | None = _as_in_train("allow_public_store", "Accept a store that anyone can read.")
    max_seconds: Seconds | None = _as_in_train("max_seconds", "The time limit. The pictures so far are returned.")
    max_cost_usd: Positive | None = _as_in_train("max_cost_usd", "The spending cap. The pictures so far are returned.")
    usd_per_hour: Positive | None = _as_in_train(
        "usd_per_hour", "The worker's hourly price, if it cannot look that up."
    )
    metadata: Metadata = metadata_param()
    gpu: Text | None = _as_in_train("gpu", "For `plan` only: the GPU to plan for.")
    config: GenerateConfig | None = optional_param(
        "The [job-file keys](#precision-and-memory) that set the precision and the use of memory.",
        "an object with any of device, train and model",
    )

    @property
    def entries(self) -> list[LoraEntry]:
        """The LoRAs, with a job's `name` as the only one."""
        return [LoraEntry(name=self.name)] if self.name else self.loras or []

    @property
    def job_names(self) -> list[str]:
        """The jobs to look up in the store."""
        return _distinct([entry.name for entry in self.entries if entry.name and not entry.job])

    @property
    def controls(self) -> list[str]:
        return _distinct([source for prompt in self.prompts for source in prompt.controls])
