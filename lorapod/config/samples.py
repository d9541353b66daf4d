"""A job file's preview prompts, with their flags and defaults worked out."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lorapod.config.distilled import previewed_distilled
from lorapod.config.schema import ProcessConfig, SampleItem
from lorapod.config.trigger import fill_trigger, has_trigger
from lorapod.core import validation
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.models import Model

# A flag in a prompt, such as "--w 512" -> the key that it sets.
_FLAGS = {
    "w": "width",
    "h": "height",
    "n": "neg",
    "seed": "seed",
    "d": "seed",
    "cfg": "guidance_scale",
    "l": "guidance_scale",
    "steps": "sample_steps",
    "s": "sample_steps",
    "m": "network_multiplier",
    "network_multiplier": "network_multiplier",
    "frames": "num_frames",
    "num_frames": "num_frames",
    "fps": "fps",
    "ctrl_img": "ctrl_img_1",
}
_FLAG = re.compile(rf"(?<!\S)--({'|'.join(_FLAGS)})(?!\S)")
_MAX_PREVIEW_PIXELS = 2**30  # in all frames together, which are decoded into memory at once


@dataclass(frozen=True, kw_only=True)
class PreviewRequest:
    prompt: str
    negative: str
    width: int
    height: int
    frames: int
    fps: float
    seed: int
    guidance: float
    steps: int
    strength: float
    controls: tuple[Path, ...]
    shift: float | None = None  # a distilled model's timestep shift; None leaves it to the family
    shows_subject: bool = True


def previews_of(model: Model, process: ProcessConfig) -> list[PreviewRequest]:
    if process.train.disable_sampling:
        return []
    sample = process.sample
    latent = model.spec.latent
    multiple = model.preview_multiple or latent.token_side
    distilled = previewed_distilled(model, process)
    previews = []
    for index, written in enumerate(sample.items):
        item = apply_flags(written, index)
        default_seed = sample.seed + index if sample.walk_seed else sample.seed
        chosen = sample.model_copy(update={"seed": default_seed} | item.model_dump(exclude_none=True))
        if distilled:  # the job's own guidance and steps are meant for the model that it trains
            settings = {"guidance_scale": distilled.guidance, "sample_steps": item.sample_steps or distilled.steps}
            chosen = chosen.model_copy(update=settings)
        previews.append(
            PreviewRequest(
                prompt=fill_trigger(item.prompt, process.prompt_trigger),
                negative=fill_trigger(chosen.neg, process.prompt_trigger),
                width=chosen.width // multiple * multiple,
                height=chosen.height // multiple * multiple,
                frames=latent.fit_frames(chosen.num_frames) if model.kind == "video" else 1,
                fps=chosen.fps,
                seed=chosen.seed,
                guidance=chosen.guidance_scale,
                steps=chosen.sample_steps,
                strength=chosen.network_multiplier,
                controls=tuple(absolute_path(path) for path in item.control_files),
                shift=distilled.shift if distilled else None,
                shows_subject=_shows_subject(item, process.trigger_words),
            )
        )
        _check_size(previews[-1], index)
    return previews


def _shows_subject(item: SampleItem, triggers: list[str]) -> bool:
    if item.subject is not None:
        return item.subject
    return not triggers or any(has_trigger(item.prompt.lower(), trigger.lower()) for trigger in triggers)


def _check_size(preview: PreviewRequest, index: int) -> None:
    if preview.width * preview.height * preview.frames > _MAX_PREVIEW_PIXELS:
        raise JobError(
            "invalid_request",
            f"Preview prompt {index + 1} asks for {preview.frames} frames of {preview.width} x {preview.height} "
            f"pixels, over the limit of {_MAX_PREVIEW_PIXELS / 1e6:,.0f} megapixels in all. Lower its width, height or "
            "num_frames.",
        )


def control_problem(model: Model, preview: PreviewRequest) -> str | None:
    """Say why the model cannot generate this preview from its control pictures, or return None if it can."""
    if model.starts_from_picture:
        if len(preview.controls) != 1:
            return f"{model.key} makes a video that starts from a picture, so give the prompt exactly one ctrl_img"
    elif model.needs_controls and not preview.controls:
        return f"{model.key} edits an image, so give the prompt a ctrl_img"
    elif len(preview.controls) > model.max_controls:
        if not model.max_controls:
            return f"{model.key} takes no ctrl_img, so remove it from the prompt"
        return f"{model.key} takes {model.max_controls} ctrl_img at most, so remove the others"
    missing = [path for path in preview.controls if not os.path.isfile(path)]  # noqa: PTH113 (never raises)
    if missing:
        return f"its ctrl_img {missing[0]} does not exist, so correct the path"
    return None


def apply_flags(item: SampleItem, index: int) -> SampleItem:
    """Move the flags out of a prompt's text and into its keys. `index` is its position, for an error message."""
    if item.literal:
        return item
    prompt, *rest = _FLAG.split(item.prompt)
    flags: dict[str, str] = {}
    for flag, value in zip(rest[::2], rest[1::2], strict=True):
        if flags.setdefault(_FLAGS[flag], value.strip()) != value.strip():
            raise JobError("invalid_request", f"Preview prompt {index + 1} gives {_FLAGS[flag]} twice. Keep one flag.")
    try:
        return SampleItem.model_validate({**item.model_dump(), **flags, "prompt": prompt.strip()})
    except ValidationError as error:
        raise validation.invalid_request_error(
            error, lambda field: f"The {field} flag of preview prompt {index + 1}"
        ) from None
