"""What lorapod's trainer does with each job-file key: use it, ignore it, or refuse it by name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lorapod.config.checks import model_of
from lorapod.config.key_places import advice_outside_request, job_file_places
from lorapod.config.presets import place_of
from lorapod.config.request import Params
from lorapod.config.schema import ModelConfig, ProcessConfig, Section
from lorapod.config.unsupported_features import FEATURES
from lorapod.core.errors import JobError, join_problems
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.qtypes import QTYPES, split_qtype
from lorapod.core.suggestions import did_you_mean
from lorapod.core.typed_values import without_quotes
from lorapod.core.validation import MAX_EXPLAINED_PROBLEMS, format_value

# The keys that take one of a few values.
CHOICES: Mapping[str, tuple[str, ...]] = {
    "type": ("sd_trainer", "diffusion_trainer", "ui_trainer"),
    "network.type": ("lora", "lokr"),
    "save.dtype": ("fp16", "bf16", "fp32"),
    "train.dtype": ("bf16", "fp32"),  # fp16 overflows on these models
    "train.noise_scheduler": ("flowmatch",),
    "train.optimizer": ("adamw", "adam", "adamw8bit", "adam8bit", "adafactor", "prodigy"),
    "train.lr_scheduler": ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "step"),
    "train.timestep_type": ("sigmoid", "linear", "weighted", "shift", "flux_shift"),
    "train.content_or_style": ("balanced", "content", "style"),
    "train.loss_type": ("mse", "mae"),
    "sample.sampler": ("flowmatch",),
    "sample.format": ("jpg", "jpeg", "png", "webp"),
}

_BOOKKEEPING = "It is for ostris/ai-toolkit's own logs and web UI."
_NO_CONV = "The trained blocks have no convolution layers."
_NO_AUDIO = "These models have no audio."
_ALWAYS_CACHED = "Latents are always cached."
_REFUSED_FEATURE = "It is an option of a feature that is refused when it is switched on."
# The keys that are accepted and ignored, each with the reason why it cannot change the LoRA.
IGNORED: Mapping[str, str] = {
    "performance_log_every": _BOOKKEEPING,
    "sqlite_db_path": _BOOKKEEPING,
    "logging.use_ui_logger": _BOOKKEEPING,
    "logging.verbose": _BOOKKEEPING,
    "network.conv": _NO_CONV,
    "network.conv_alpha": _NO_CONV,
    "network.old_lokr_format": "A LoKr's layers are always named as a LoRA's are.",
    "save.save_format": "A LoRA is always saved as safetensors.",
    "datasets.cache_latents": _ALWAYS_CACHED,
    "datasets.cache_latents_to_disk": _ALWAYS_CACHED,
    "datasets.do_i2v": "The model decides. wan22_14b_i2v is always image-to-video, and no other model is.",
    "datasets.do_audio": _NO_AUDIO,
    "datasets.audio_normalize": _NO_AUDIO,
    "datasets.audio_preserve_pitch": _NO_AUDIO,
    "train.audio_loss_multiplier": _NO_AUDIO,
    "train.guidance_loss_target": _REFUSED_FEATURE,
    "train.blank_prompt_preservation_multiplier": _REFUSED_FEATURE,
    "train.differential_guidance_scale": _REFUSED_FEATURE,
    "model.layer_offloading_text_encoder_percent": "The text encoder never shares the GPU with the transformer.",
    "model.block_compile": "Compiling is always done block by block.",
}
# The keys that are refused when they are switched on, each with what to do instead.
REFUSED: Mapping[str, str] = {
    "datasets.controls": "remove it, and give control images in control_path",
    "datasets.auto_frame_count": "set it to false, and give num_frames",
    "model.model_kwargs.rgba": "set it to false, as transparent images are trained on a plain background",
    "model.model_kwargs.turbo": "remove it, and train on the base model",
    "model.model_kwargs.control_image_max_pixels": "remove it, as match_target_res decides a control image's size",
    "train.do_guidance_loss": "set it to false",
    "train.train_text_encoder": "set it to false",
    "model.te_name_or_path": "remove it, and give the folder in model.model_paths.text_encoder",
    "model.model_kwargs.text_pad_multiple": "remove it, as each model's text is padded as in its own training",
    "model.model_kwargs.model_path": "remove it, and give the weights in model.name_or_path",
    "model.model_kwargs.config_path": "remove it, as the sizes are read from the transformer's config.json",
    "model.model_kwargs.ae_path": "remove it, and give the folder in model.model_paths.vae",
    "train.start_step": "remove it, as a job resumes from its checkpoint's own step",
    "train.blank_prompt_preservation": "set it to false",
    "train.do_differential_guidance": "set it to false",
    "model.model_kwargs.edit": "remove it, and choose an edit model to learn an edit",
    "model.model_kwargs.kv_cache": "remove it, and choose an edit model to learn an edit",
    "model.model_kwargs.max_text_length": "remove it, as each model reads as many tokens as it was trained on",
    "model.model_kwargs.mmdit_config": "remove it, as the sizes are read from the transformer's config.json",
    "model.model_kwargs.checkpoint_filename": "remove it, and give the weights in model.name_or_path",
    "model.model_kwargs.text_encoder_path": "remove it, and give the folder in model.model_paths.text_encoder",
    "model.model_kwargs.vae_path": "remove it, and give the folder in model.model_paths.vae",
}
_TRAIN_UNET = "train.train_unet"
_DATASET_BATCH_SIZE = "datasets.batch_size"
_UPSTREAM_VALIDATION = "train.validation_config"
# The keys that are not in the schema and have a rule of their own, each with that rule.
SPECIAL: Mapping[str, str] = {
    "train.noise_scheduler": "It must be `flowmatch`.",
    "sample.sampler": "It must be `flowmatch`.",
    _TRAIN_UNET: "It must be `true`.",
    _DATASET_BATCH_SIZE: "It is refused unless it equals `train.batch_size`.",
    _UPSTREAM_VALIDATION: "It is ignored with a warning. Use `validation` instead.",
}
# A job file's keys that go into its request. A feature that is off stays out, so that it is in no fingerprint.
_PASSED_KEYS = {*CHOICES, *IGNORED, *REFUSED, *SPECIAL, "train.bypass_guidance_embedding"}
_LISTED_KEYS = {*_PASSED_KEYS, *FEATURES}
# With AI_TOOLKIT_DIR, a job's fingerprint depends on whether these are set. So their defaults are never filled in.
LOKR_KEYS = ("lokr_factor", "lokr_full_rank")


@dataclass(frozen=True)
class _KeyValue:
    """One value in a process block, with its place."""

    path: str  # such as "datasets[0].fps"
    name: str  # the last part of the path, such as "fps"
    value: Any
    section: Section

    @property
    def key(self) -> str:
        """The path without list indexes, as the tables above spell it."""
        return re.sub(r"\[\d+\]", "", self.path) if "[" in self.path else self.path

    @property
    def is_unknown(self) -> bool:
        return self.key not in _LISTED_KEYS and self.name not in type(self.section).model_fields

    @property
    def known_siblings(self) -> list[str]:
        """The names that this value's section knows."""
        parent = self.key.removesuffix(self.name)
        listed_names = [key.removeprefix(parent) for key in sorted(_LISTED_KEYS) if key.startswith(parent)]
        return [*type(self.section).model_fields, *(name for name in listed_names if "." not in name)]


def check_support(process: ProcessConfig, *, strict: bool, prefix: str = "") -> list[str]:
    """Raise if the trainer cannot do what the keys ask for, and return warnings otherwise.

    The format ignores unknown keys, so in a job file they only warn. In a request (`strict`) they are refused.
    Messages put `prefix` in front of each key.
    """
    problems: list[str] = []
    warnings: list[str] = []
    unknown_key_messages = problems if strict else warnings
    unexplained = 0  # unknown keys that are only counted, because finding the nearest name is slow
    for entry in _walk(process, ""):
        label = prefix + entry.path[:200]
        problem = _unsupported_value(entry, process)
        if problem:
            problems.append(f"{label} {problem}")
        elif entry.key == _UPSTREAM_VALIDATION and entry.value:
            text = f"{label} is ignored. To get a loss on held-out items, set validation instead."
            warnings.append(Notice(NoticeKind.IGNORED_KEY, text))
        elif entry.is_unknown and len(unknown_key_messages) >= MAX_EXPLAINED_PROBLEMS:
            unexplained += 1
        elif entry.is_unknown:
            unknown_key_messages.append(_explain_unknown_key(entry, label, prefix, strict=strict))

    for message, is_required in _unknown_qtypes(process.model, prefix):
        if is_required:
            problems.append(message)
        else:
            warnings.append(message)
    if "network" not in process.model_fields_set:
        problems.append(
            f"{prefix}network is missing, but only adapters can be trained. Add a network of type lora or lokr."
        )

    if problems:
        raise JobError("invalid_request", join_problems(problems, more=unexplained if strict else 0))
    if unexplained:
        warnings.append(Notice(NoticeKind.IGNORED_KEY, f"{unexplained} more unknown keys are ignored."))
    return warnings + _surprising_settings(process)


def known_keys(section: Section, prefix: str = "") -> dict[str, Any]:
    """Return a section as plain data, with the defaults filled in and without the unknown keys."""

    def to_plain_data(value: Any, name: str) -> Any:
        if isinstance(value, Section):
            return known_keys(value, f"{prefix}{name}.")
        if isinstance(value, list):
            return [to_plain_data(item, name) for item in value]
        return value

    fields = type(section).model_fields
    unset = set(LOKR_KEYS) - section.model_fields_set
    return {
        name: to_plain_data(value, name)
        for name, value in section
        if (name in fields or prefix + name in _PASSED_KEYS) and name not in unset
    }


def _walk(section: Section, prefix: str) -> Iterator[_KeyValue]:
    """Yield every value in a section and in the sections below it."""
    for name, value in section:
        if isinstance(value, Section):
            yield from _walk(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Section):
            for index, item in enumerate(value):
                yield from _walk(item, f"{prefix}{name}[{index}].")
        else:
            yield _KeyValue(path=prefix + name, name=name, value=value, section=section)


def _unsupported_value(entry: _KeyValue, process: ProcessConfig) -> str | None:
    """Return why a known key's value is refused, as the words that follow the key's name. None means it is fine."""
    key = entry.key
    value = entry.value
    if key in CHOICES and value not in CHOICES[key]:
        return f"{format_value(value)} is not supported: use {' or '.join(CHOICES[key])}."
    value = without_quotes(value, entry.name) if key in _LISTED_KEYS else value
    if key in FEATURES and FEATURES[key].is_on(value, process, entry.section):
        return f"would change what is learned, but is not supported by this version: {FEATURES[key].fix}."
    if key in REFUSED and value:
        return f"is not supported by this version: {REFUSED[key]}."
    if key == _TRAIN_UNET and not value:
        return "is false, which leaves nothing to train: set it to true."
    if key == _DATASET_BATCH_SIZE and value and value != process.train.batch_size:
        return "is not supported by this version: remove it, as train.batch_size applies to every dataset."
    return None


def _explain_unknown_key(entry: _KeyValue, label: str, prefix: str, *, strict: bool) -> str:
    misspelling = did_you_mean(entry.name, entry.known_siblings)
    other_place = advice_for_job_key(entry.name, prefix)
    if misspelling and other_place:
        advice = f"{misspelling} If not, {other_place[0].lower()}{other_place[1:]}"
    else:
        advice = misspelling or other_place or "The keys are listed in docs/job-file-reference.md."
    if strict:
        return f"{label} is not a key that this trainer reads. {advice}"
    return Notice(NoticeKind.IGNORED_KEY, f"{label} is not a key that this trainer reads, and is ignored. {advice}")


def advice_for_job_key(name: str, prefix: str) -> str:
    """Return the sentence that says where a key in a job file belongs, or "" if it is known nowhere."""
    places = job_file_places(name)
    param_place = place_of(name)
    if param_place and param_place not in places:
        return f"Use {' or '.join(prefix + place for place in (param_place, *places))} instead."
    if places:
        return f"Move it to {' or '.join(prefix + place for place in places)}."
    advice = advice_outside_request(name)
    if not advice and name in Params.model_fields:
        return f"Set it as a request's params.{name}."
    return advice


def _unknown_qtypes(model: ModelConfig, prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield a message for each unknown quantisation format that may be used, and whether the job requires it."""

    def message(key: str, qtype: str) -> str:
        return f"{prefix}model.{key} {format_value(qtype)} is not supported: use {' or '.join(QTYPES)}."

    if model.qtype and model.quantize is not False and split_qtype(model.qtype)[0] not in QTYPES:
        yield message("qtype", model.qtype), model.quantize is True
    if model.qtype_te and model.quantize_te is not False and model.qtype_te not in QTYPES:
        yield message("qtype_te", model.qtype_te), model.quantize_te is True


def _surprising_settings(process: ProcessConfig) -> list[str]:
    """Return warnings for settings that are obeyed, but that may not do what the user expects."""
    network = process.network
    warnings = []
    if network.is_lokr and network.dropout:
        warnings.append("network.dropout is ignored, because a LoKr has no dropout.")
    if network.lora_alpha != network.lora_rank and not network.has_rank:
        warnings.append("linear_alpha is ignored, because a LoKr of full rank always trains at scale 1.")
    elif network.lora_alpha != network.lora_rank:
        warnings.append(
            f"linear_alpha {network.lora_alpha:g} differs from the rank {network.lora_rank}, so the LoRA trains "
            f"at scale {network.lora_alpha / network.lora_rank:g}, where ostris/ai-toolkit would use 1. The "
            "scale is part of the saved weights, so load the LoRA at strength 1."
        )
    asks_for_i2v = any(dataset.num_frames > 1 and getattr(dataset, "do_i2v", False) for dataset in process.datasets)
    if asks_for_i2v and not model_of(process).starts_from_picture:
        warnings.append("do_i2v has no effect on a text-to-video model. For image-to-video, choose wan22_14b_i2v.")
    if process.train.discards_captions:
        warnings.append(
            "train.unload_text_encoder without cache_text_embeddings discards the captions and trains only "
            "the trigger word. Set cache_text_embeddings to true to keep the captions."
        )
    return warnings
