"""What our trainer does with each job-file key: honour it, ignore it, or refuse it by name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lorapod.config.schema import ProcessConfig, Section
from lorapod.core.errors import JobError, listed
from lorapod.core.notices import Notice, NoticeKind
from lorapod.core.qtypes import QTYPES, split_qtype
from lorapod.core.validation import MOST_EXPLAINED, nearest, shown

CHOICES: Mapping[str, tuple[str, ...]] = {
    "type": ("sd_trainer", "diffusion_trainer", "ui_trainer"),
    "network.type": ("lora",),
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

# These cannot change the LoRA: bookkeeping, caches that are always on, layers that these models lack,
# and options of a feature that is refused when it is switched on.
IGNORED = frozenset(
    {
        "performance_log_every",
        "sqlite_db_path",
        "logging.use_ui_logger",
        "logging.verbose",
        "network.conv",
        "network.conv_alpha",
        "network.lokr_full_rank",
        "network.lokr_factor",
        "save.save_format",
        "datasets.cache_latents",
        "datasets.cache_latents_to_disk",
        "datasets.do_audio",
        "datasets.audio_normalize",
        "datasets.audio_preserve_pitch",
        "train.audio_loss_multiplier",
        "train.guidance_loss_target",
        "train.blank_prompt_preservation_multiplier",
        "train.differential_guidance_scale",
        "model.layer_offloading_text_encoder_percent",
        "model.block_compile",  # a compile is always by block
    }
)
# Refused when switched on, with what to do instead.
REFUSED: Mapping[str, str] = {
    "datasets.controls": "remove it and give control pictures in control_path",
    "datasets.do_i2v": "set it to false, as these models are text-to-video",
    "datasets.auto_frame_count": "set it to false, and give num_frames",
    "train.do_guidance_loss": "set it to false",
    "train.train_text_encoder": "set it to false",
    "train.start_step": "remove it, as a job goes on from its checkpoint's own step",
    "train.bypass_guidance_embedding": "set it to false, as it is meant for Flex models",
    "train.blank_prompt_preservation": "set it to false",
    "train.do_differential_guidance": "set it to false",
}
REQUIRED_TRUE = frozenset({"train.train_unet"})
_OWN_BATCH, _OWN_VALIDATION = "datasets.batch_size", "train.validation_config"
_JUDGED = {*CHOICES, *IGNORED, *REFUSED, *REQUIRED_TRUE, _OWN_BATCH, _OWN_VALIDATION}


def check_support(process: ProcessConfig, *, strict: bool, prefix: str = "") -> list[str]:
    """Raise for what our trainer cannot do, and return warnings.

    The format ignores unknown keys, so in a job file they warn; in a request (`strict`) they are refused.
    """
    problems: list[str] = []
    warnings: list[str] = []
    unexplained = 0
    for path, value, section, name in _walk(process, ""):
        key, field = re.sub(r"\[\d+\]", "", path), prefix + path[:200]
        if key in CHOICES and value not in CHOICES[key]:
            problems.append(f"{field} {shown(value)} is not supported: use {' or '.join(CHOICES[key])}.")
        elif key in REFUSED and value:
            problems.append(f"{field} is not supported by this version: {REFUSED[key]}.")
        elif key in REQUIRED_TRUE and not value:
            problems.append(f"{field} is false, which leaves nothing to train: set it to true.")
        elif key == _OWN_BATCH and value and value != process.train.batch_size:
            problems.append(f"{field} is not supported by this version: remove it, as train.batch_size counts for all.")
        elif key == _OWN_VALIDATION and value:
            text = f"{field} only logs a loss, and is ignored: for one on held-out items, set validation."
            warnings.append(Notice(NoticeKind.IGNORED_KEY, text))
        elif key not in _JUDGED and name not in type(section).model_fields:
            if len(problems if strict else warnings) >= MOST_EXPLAINED:
                unexplained += 1
                continue
            parent = key.removesuffix(name)
            siblings = {k.removeprefix(parent) for k in _JUDGED if k.startswith(parent)}
            meant = nearest(name, {*type(section).model_fields, *siblings})
            if strict:
                problems.append(f"{field} is not a key that this trainer reads: did you mean {meant}?")
            else:
                text = f"{field} is not a key that this trainer reads, and is ignored (nearest: {meant})."
                warnings.append(Notice(NoticeKind.IGNORED_KEY, text))
    base = process.model
    for key, qtype, is_on in (("qtype", base.qtype, base.quantize), ("qtype_te", base.qtype_te, base.quantize_te)):
        if qtype and is_on is not False and (split_qtype(qtype)[0] if key == "qtype" else qtype) not in QTYPES:
            unknown = f"{prefix}model.{key} {shown(qtype)} is not supported: use {' or '.join(QTYPES)}."
            (problems if is_on else warnings).append(unknown)
    if "network" not in process.model_fields_set:
        problems.append(f"{prefix}network is missing, which asks for a full fine-tune: add one of type lora.")
    if problems:
        raise JobError("invalid_request", listed(problems, more=unexplained if strict else 0))
    if unexplained:
        warnings.append(Notice(NoticeKind.IGNORED_KEY, f"Each of {unexplained} more unknown keys is ignored."))
    return warnings + _surprises(process)


def known_keys(section: Section, prefix: str = "") -> dict[str, Any]:
    """With every default spelt out, and without the keys that a request would be refused for."""

    def plain(value: Any, name: str) -> Any:
        if isinstance(value, Section):
            return known_keys(value, f"{prefix}{name}.")
        return [plain(item, name) for item in value] if isinstance(value, list) else value

    own = type(section).model_fields
    return {name: plain(value, name) for name, value in section if name in own or prefix + name in _JUDGED}


def _walk(section: Section, prefix: str) -> Iterator[tuple[str, Any, Section, str]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _walk(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Section):
            for index, item in enumerate(value):
                yield from _walk(item, f"{prefix}{name}[{index}].")
        else:
            yield prefix + name, value, section, name


def _surprises(process: ProcessConfig) -> list[str]:
    network, train, warnings = process.network, process.train, []
    if network.lora_alpha != network.lora_rank:
        warnings.append(
            f"linear_alpha {network.lora_alpha:g} differs from the rank {network.lora_rank}, so the LoRA trains "
            f"at scale {network.lora_alpha / network.lora_rank:g}, where ostris/ai-toolkit would use 1. The "
            "scale is part of the saved weights: load them at strength 1."
        )
    if train.discards_captions:
        warnings.append(
            "train.unload_text_encoder without cache_text_embeddings discards the captions and trains only "
            "the trigger word: set cache_text_embeddings to true to keep them."
        )
    return warnings
