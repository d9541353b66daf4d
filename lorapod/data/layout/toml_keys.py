"""The keys of kohya's and musubi-tuner's dataset .toml. Each is honoured, harmless or refused."""

import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from lorapod.core.advice import param_name
from lorapod.core.validation import format_value
from lorapod.data.layout.subset import DatasetSource

# A key of the .toml -> the job file's dataset key that means the same.
SAME_AS = {
    "is_reg": "is_reg",
    "num_repeats": "num_repeats",
    "resolution": "resolution",
    "flip_aug": "flip_x",
    "alpha_mask": "alpha_mask",
    "network_multiplier": "network_weight",
    "class_tokens": "default_caption",
    "caption_extension": "caption_ext",
    "caption_dropout_rate": "caption_dropout_rate",
    "shuffle_caption": "shuffle_tokens",
    "caption_tag_dropout_rate": "token_dropout_rate",
    "keep_tokens": "keep_tokens",
    "target_frames": "num_frames",
    "max_frames": "num_frames",
}
FOLDERS = ("image_dir", "image_directory", "video_directory")
TABLES = ("metadata_file", "image_jsonl_file", "video_jsonl_file")
PARTNER_FOLDERS = ("control_directory", "conditioning_data_dir")
CAPTION_PARTS = ("caption_prefix", "class_tokens", "caption_suffix")
_TEXTS = (*FOLDERS, *TABLES, *PARTNER_FOLDERS, *CAPTION_PARTS)
_CONTROL_RESOLUTIONS = ("control_resolution", "qwen_image_edit_control_resolution")
# lorapod has its own buckets, resizing and cache, and reads each clip's frame rate from its file.
HARMLESS = frozenset(
    {"enable_bucket", "bucket_no_upscale", "bucket_reso_steps", "min_bucket_reso", "max_bucket_reso"}
    | {"resize_interpolation", "cache_info", "cache_directory", "debug_dataset", "source_fps"}
    # These count only together with a key that is refused, or for a model that lorapod does not train.
    | {"token_warmup_min", "validation_seed", "frame_stride", "frame_sample", "fp_latent_window_size"}
)
# A key that is refused -> the values that are accepted, and what to do about any other.
_REFUSED: Mapping[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(("color_aug", "random_crop", "multiple_target", "fp_1f_no_post"), ((False,), "Remove it")),
    **dict.fromkeys(("token_warmup_step", "caption_dropout_every_n_epochs"), ((0,), "Remove it")),
    **dict.fromkeys(("face_crop_aug_range", "fp_1f_clean_indices", "fp_1f_target_index"), ((), "Remove it")),
    **dict.fromkeys(
        ("no_resize_control", "flux_kontext_no_resize_control", "qwen_image_edit_no_resize_control"),
        ((False,), "Remove it, as the model decides the size of control images"),
    ),
    "custom_attributes": (({},), "Remove it"),
    "enable_wildcard": ((False,), "Remove it, and write each caption out"),
    "caption_separator": ((",", ", "), "Remove it, and separate the parts of each caption with commas"),
    "secondary_separator": (("",), "Remove it, also from the captions"),
    "keep_tokens_separator": (("",), "Remove it, also from the captions, and set keep_tokens"),
    "validation_split": ((0,), "Remove it, and set the job's validation"),
    "prior_loss_weight": ((1,), "Remove it, and set the job's train.reg_weight"),
    "frame_extraction": (("head", "chunk", "full"), 'Set it to "head", "chunk" or "full"'),
}
_KNOWN = frozenset({*SAME_AS, *_TEXTS, *_CONTROL_RESOLUTIONS, *HARMLESS, *_REFUSED, "batch_size"})
_MAX_FRAMES = 129  # musubi-tuner's default


def problems_of(table: Mapping[str, Any], source: DatasetSource) -> Iterator[str]:
    """Yield a sentence for each key of one subset that cannot be honoured."""
    for key, value in table.items():
        setting = f"{key} = {format_value(value)}"
        if key not in _KNOWN:
            similar = difflib.get_close_matches(key, _KNOWN, n=1)
            fix = f"Did you mean {similar[0]}?" if similar else "Remove it."
            yield f"{format_value(key)} is not a key of kohya's or musubi-tuner's datasets. {fix}"
        elif key in _REFUSED and value not in _REFUSED[key][0]:
            yield f"{setting} is not supported. {_REFUSED[key][1]}."
        elif key in _TEXTS and not isinstance(value, str):
            yield f"{setting} must be text. Put it in quotes."
        elif key in _CONTROL_RESOLUTIONS and not _is_the_models_control_size(value, source):
            yield f"{setting} is not supported. Remove it, as the model decides the size of control images."
        elif key == "batch_size" and str(value) != str(source.process.train.batch_size) and not source.gives_batch_size:
            yield (
                f"{setting} differs from the job's {source.process.train.batch_size}, which holds for all datasets. "
                f"Set {param_name('batch_size')} to the one that you want."
            )
    if table.get("frame_extraction") != "full" and "num_frames" not in source.given_keys and 1 in _frame_counts(table):
        num_frames = param_name("num_frames")
        yield f"target_frames has 1, but single frames of clips are not trained. Remove the 1, or set {num_frames}."


def dataset_keys(table: Mapping[str, Any], source: DatasetSource) -> list[dict[str, Any]]:
    """Return a subset's keys under the job file's names. There is one set for each length at which clips train."""
    keys = {SAME_AS[key]: value for key, value in table.items() if key in SAME_AS and SAME_AS[key] != "num_frames"}
    if "resolution" in keys:
        keys["resolution"] = _side_of(keys["resolution"])
    caption = " ".join(filter(None, map(table.get, CAPTION_PARTS)))
    if caption:
        keys["default_caption"] = caption
    if "video_directory" in table or "video_jsonl_file" in table:  # The other ways take each video's start.
        keys["cut_videos"] = table.get("frame_extraction") == "chunk"
    counts = [table.get("max_frames", _MAX_FRAMES)] if table.get("frame_extraction") == "full" else _frame_counts(table)
    if source.model.kind != "video" or not counts:
        return [keys]
    if "num_frames" in source.given_keys:  # It wins, so all lengths would give the same clips.
        counts = counts[:1]
    return [keys | {"num_frames": count} for count in counts]


def _frame_counts(table: Mapping[str, Any]) -> list[Any]:
    counts = table.get("target_frames", [])
    return counts if isinstance(counts, list) else [counts]


def _side_of(resolution: Any) -> Any:
    """Return the side of the square that has the area of `[width, height]`. Any other value is left as it is."""
    is_size = isinstance(resolution, list) and len(resolution) == 2
    if is_size and all(isinstance(side, int) and 0 < side < 2**31 for side in resolution):
        return round(math.sqrt(math.prod(resolution)))
    return resolution


def _is_the_models_control_size(resolution: Any, source: DatasetSource) -> bool:
    spec = source.model.controls
    if not (spec and spec.vae_area) or source.process.model.model_kwargs.match_target_res:
        return False
    return bool(_side_of(resolution) == math.isqrt(spec.vae_area))
