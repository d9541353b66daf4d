"""A model's preset, and a request's params merged over it."""

import copy
import functools
import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lorapod.config.concepts import dataset_entries
from lorapod.config.job_file import parse_yaml
from lorapod.config.request import Params
from lorapod.core.errors import JobError
from lorapod.core.settings import BUNDLED
from lorapod.core.validation import Count
from lorapod.models import Model

RawSection = dict[str, Any]

# param -> its place in the process block
_PLACES = {
    "output_path": ("training_folder",),
    "trigger_word": ("trigger_word",),
    "seed": ("training_seed",),
    "steps": ("train", "steps"),
    "batch_size": ("train", "batch_size"),
    "learning_rate": ("train", "lr"),
    "network_type": ("network", "type"),
    "lora_rank": ("network", "linear"),
    "lora_alpha": ("network", "linear_alpha"),
    "save_every": ("save", "save_every"),
    "sample_every": ("sample", "sample_every"),
    "model_path": ("model", "name_or_path"),
    "low_noise_model_path": ("model", "low_noise_name_or_path"),
    "validation": ("validation",),
}
# For the param `network_type`. The job file's own default, -1, leaves a LoKr about 5% of a LoRA's parameters.
_LOKR_FACTOR = 16
_MAX_PREVIEW_ROUNDS = 12  # when previews follow a request's `save_every`; no preset has more
_SIDE_MULTIPLE = 32  # every model's full size is a multiple of this
_COUNT: TypeAdapter[int] = TypeAdapter(Count)
_EVERY_DATASET = ("resolution", "num_frames", "alpha_mask", "skip_bad_files")


def place_of(param: str) -> str | None:
    """Return the path in a process block that a param sets, such as "train.lr", if it sets just one."""
    if param == "from_lora":
        return "network.pretrained_lora_path"
    if param == "dataset_path":
        return "datasets[0].folder_path"
    return ".".join(_PLACES[param]) if param in _PLACES else None


def load_preset(model: Model) -> RawSection:
    """Read the preset's process block. Each caller gets a copy, so no job can leave anything in it."""
    text = (BUNDLED / "presets" / f"{model.key}.yaml").read_text(encoding="utf-8")
    return copy.deepcopy(_parse_preset(text))


@functools.cache
def _parse_preset(text: str) -> RawSection:
    return parse_yaml(text)["config"]["process"][0]


def preset_defaults(model: Model) -> RawSection:
    """Return a preset's values under their param names."""
    preset = load_preset(model)
    defaults = {}
    for param, (*sections, key) in _PLACES.items():
        if sections and param != "model_path" and key in preset[sections[0]]:
            defaults[param] = preset[sections[0]][key]
    dataset = preset["datasets"][0]
    return defaults | {
        "lora_alpha": defaults["lora_rank"],
        "resolution": dataset["resolution"],
        "num_frames": dataset.get("num_frames", 1),
    }


def generation_defaults(model: Model) -> RawSection:
    """Return the size, steps and guidance at which a model generates best, under their param names.

    A preset's previews have these steps and this guidance, but may be smaller than the size that it trains at.
    """
    preset = load_preset(model)
    sample = preset["sample"]
    scale = max(preset["datasets"][0]["resolution"]) / math.sqrt(sample["width"] * sample["height"])
    size = {side: round(sample[side] * scale / _SIDE_MULTIPLE) * _SIDE_MULTIPLE for side in ("width", "height")}
    return size | {key: sample[key] for key in ("sample_steps", "guidance_scale")}


def has_own_prompts(params: Params) -> bool:
    """Tell whether a request gives its previews' prompts. Otherwise they are taken from its captions."""
    sample = (params.config or {}).get("sample") or {}
    return bool(params.sample_prompts or sample.get("prompts") or sample.get("samples"))


def merge_params(preset: RawSection, params: Params) -> RawSection:
    """Build a job's process block. `params.config` overrides the preset, and the other params override both."""
    block = _with_config(preset, params.config or {})
    given = params.model_dump(exclude_none=True, exclude={"dataset_files"})
    for param in given.keys() & _PLACES.keys():
        *sections, key = _PLACES[param]
        section = block[sections[0]] if sections else block
        section[key] = given[param]
    _align_intervals(block, params)
    if params.from_lora:
        block["network"]["pretrained_lora_path"] = list(params.from_lora)
    if params.network_type == "lokr":
        block["network"].setdefault("lokr_factor", _LOKR_FACTOR)
    if "lora_rank" in given:
        block["network"].pop("rank", None)
        if block["network"]["type"] == "lokr":  # or the rank that was asked for would be ignored
            block["network"]["lokr_full_rank"] = False
    entries = dataset_entries(given, has_inline_files=params.dataset_files is not None)
    shared = {param: given[param] for param in _EVERY_DATASET if param in given}
    block["datasets"] = [_merged(preset["datasets"][0], entry) | shared for entry in entries]
    if "sample_prompts" in given:
        block["sample"].pop("prompts", None)
        block["sample"]["samples"] = [item | {"literal": True} for item in given["sample_prompts"]]
        block["train"]["disable_sampling"] = not given["sample_prompts"]
    return block


def _align_intervals(block: RawSection, params: Params) -> None:
    """Keep previews and saves on the same steps, if a request sets only one of the two intervals."""
    config = params.config or {}
    sets_saves = params.save_every or (config.get("save") or {}).get("save_every") is not None
    sets_previews = params.sample_every or (config.get("sample") or {}).get("sample_every") is not None
    try:
        if sets_previews and not sets_saves:
            block["save"]["save_every"] = _COUNT.validate_python(block["sample"]["sample_every"])
        elif sets_saves and not sets_previews:
            save_every = _COUNT.validate_python(block["save"]["save_every"])
            saves = _COUNT.validate_python(block["train"]["steps"]) / save_every
            block["sample"]["sample_every"] = save_every * math.ceil(saves / _MAX_PREVIEW_ROUNDS)
    except ValidationError:  # An interval of 0 turns off only its own kind, and any other mistake is reported later.
        return


def _with_config(preset: RawSection, config: RawSection) -> RawSection:
    """Merge `params.config` over a preset, but for its datasets."""
    config = {key: value for key, value in config.items() if key != "datasets"}
    for key, value in config.items():
        if isinstance(preset.get(key), dict) and not isinstance(value, dict | None):
            advice = " A model's key goes in model, at the top level of the request." if key == "model" else ""
            raise JobError("invalid_request", f"params.config.{key} must be an object of keys and values.{advice}")
    return _merged(preset, config)


def _merged(base: RawSection, over: RawSection) -> RawSection:
    """Return a deep copy of `base` with `over` on top. Null means unset, and leaves the value of `base`."""
    result = copy.deepcopy(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = _merged(result[key], value)
        elif value is not None:
            result[key] = copy.deepcopy(value)
    return result
