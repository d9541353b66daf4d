"""The settings that a dataset of one video needs, since most presets are for still images."""

import os
from typing import Any

from lorapod.config.job_file import parse_process
from lorapod.config.link_lists import as_source
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list
from lorapod.data.media import video
from lorapod.models import Model

# Time and memory grow with the frames times their area. These are about two seconds at the area of 480p.
_FRAMES = 33
_RESOLUTION = 632
_SUFFIXES = (*video.SUFFIXES, ".ts", ".mts")


def first_source(params: Params) -> str:
    return as_source(params.dataset_path or next((entry.path for entry in params.datasets or []), ""))


def is_named_as_video(source: str) -> bool:
    """Tell a video by its suffix, without reading it."""
    if is_link(source):
        return source.partition("?")[0].lower().endswith(_SUFFIXES)
    return source.lower().endswith(_SUFFIXES) and not os.path.isdir(absolute_path(source))  # noqa: PTH112 (never raises)


def video_params(model: Model, params: Params) -> dict[str, Any]:
    """Return the frames and the resolution for a single video. A request that sets the frames is left as it is."""
    dataset = parse_process(merge_params(load_preset(model), params), "params.config.").datasets[0]
    configs = as_list((params.config or {}).get("datasets") or [])
    config_sets_frames = dataset.num_frames > 1 and any(config.get("num_frames") for config in configs)
    if config_sets_frames or params.num_frames:
        return {}
    if params.resolution or any(config.get("resolution") for config in configs):
        return {"num_frames": _FRAMES}
    return {"num_frames": _FRAMES, "resolution": _RESOLUTION}
