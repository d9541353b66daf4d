"""What a client fills in where a request is silent: the model, a video's frames, and a readable name."""

import contextlib
import os
import re
import secrets
import unicodedata
from typing import Any

from lorapod.client.offers.endpoint import find_endpoint
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params, parse_request
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import DEPLOYED_MODEL_VARIABLE, PARAM_PREFIX, absolute_path
from lorapod.core.urls import is_link
from lorapod.core.validation import format_value
from lorapod.data.media import images, video
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, proposals
from lorapod.preflight.single_video import first_source, is_named_as_video, video_params

_MAX_STEM_LENGTH = 40


def with_defaults(
    services: Services, request: dict[str, Any], questions: Questions, *, endpoint: str | None, forced_model: str | None
) -> dict[str, Any]:
    """Return the request with a model, and with the settings that a single video needs to be trained."""
    parsed = parse_request({key: value for key, value in request.items() if key != "runpod"}, {})
    source = first_source(parsed.params)
    is_video = _is_video(source)
    if parsed.named_model is None:
        key = forced_model or default_model(services, endpoint)
        request = request | {"model": _choose_model(key, questions, is_video=is_video)}
        parsed = parsed.model_copy(update={"model": request["model"]})
    if not is_video:
        return request

    model = parsed.known_model()
    if model.kind != "video":
        keys = ", ".join(other.key for other in proposals("video"))
        raise JobError("invalid_request", f"{_takes_no_clips(model)} Set {param_name('model')} to one of {keys}.")
    chosen = _video_params(model, parsed.params, source, services.settings.limits.pixels)
    return request | {"params": request["params"] | chosen}


def default_model(services: Services, endpoint: str | None) -> str | None:
    """Return the key of the model that the endpoint was deployed for, or else LORAPOD_MODEL."""
    found = find_endpoint(services, endpoint) if endpoint else None
    env = found.env if found else {}
    key = env.get(f"{PARAM_PREFIX}MODEL") or env.get(DEPLOYED_MODEL_VARIABLE)
    if key:
        return key
    key = services.settings.model
    if key and key not in MODELS:
        raise JobError(
            "invalid_request",
            f"LORAPOD_MODEL is {format_value(key)}, which is not one of {', '.join(MODELS)}. Correct it, or run "
            "`lorapod init`.",
        )
    return key


def name_after(dataset: str) -> str | None:
    """Return a new job name such as "photos-3fa9c1", or None if the dataset's name is of no use.

    The random part makes each job a new one, so that changed photos or settings never meet an earlier job's files.
    """
    if is_link(dataset):  # Any part of a link may be its signature.
        return None
    path = absolute_path(dataset)
    stem = path.name if os.path.isdir(path) else path.stem.removesuffix(".tar")  # noqa: PTH112 (never raises)
    ascii_stem = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    words = "-".join(re.findall(r"[A-Za-z0-9]+", ascii_stem))[:_MAX_STEM_LENGTH].rstrip("-")
    return f"{words}-{secrets.token_hex(3)}" if words else None


def _choose_model(default_key: str | None, questions: Questions, *, is_video: bool) -> str:
    if default_key is None:
        kinds = ["video"] if is_video else GOALS
        return questions.model("No model was chosen.", proposals(*kinds))
    model = MODELS.get(default_key)
    if is_video and model and model.kind != "video":
        return questions.model(_takes_no_clips(model), proposals("video"))
    return default_key


def _takes_no_clips(model: Model) -> str:
    return f"The dataset is a video, but {model.key} trains only on still images."


def _is_video(source: str) -> bool:
    if is_named_as_video(source):
        return True
    if is_link(source):
        return False
    path = absolute_path(source)
    return os.path.isfile(path) and os.access(path, os.R_OK) and video.is_clip(path)  # noqa: PTH113 (never raises)


def _video_params(model: Model, params: Params, source: str, most_pixels: int) -> dict[str, Any]:
    """Return the settings for a single video, with fewer frames if it is short."""
    chosen = video_params(model, params)
    if chosen and not is_link(source):
        fps = parse_process(merge_params(load_preset(model), params), "params.config.").datasets[0].fps
        with contextlib.suppress(*images.ERRORS, images.TooLargeError):  # The scan reports a video that cannot be read.
            available = video.count_frames(absolute_path(source), fps, most_pixels, at_most=chosen["num_frames"])
            fitting = model.spec.latent.frames_within(available)
            if fitting > 1:
                chosen["num_frames"] = fitting
    return chosen
