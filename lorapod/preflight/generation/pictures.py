"""The pictures that a checked `generate` request stands for, with every default filled in."""

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from lorapod.config.generate_params import GeneratePrompt, is_data_uri
from lorapod.config.samples import PreviewRequest
from lorapod.config.trigger import fill_trigger
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings, absolute_path
from lorapod.core.urls import is_link, label
from lorapod.data.media import images, start_picture
from lorapod.formats.generation import AppliedLora, PictureTask, suffix_for
from lorapod.models.sizes import Size
from lorapod.preflight.generation.check import CheckedGeneration
from lorapod.preflight.generation.loras import Stack

_MAX_PICTURE_PIXELS = 10**9  # in all frames together, which are decoded into memory at once
_MAX_REQUEST_PIXELS = 4 * 10**9
_MAX_SIDE = 8192
_ABSENT = Path(os.devnull, "absent")  # stands in for a file that is not here. The planner assumes its size
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class LocalFiles:
    """Those of a request's files that are on this machine."""

    loras: Mapping[str, Path] = field(default_factory=dict)  # by `LoraFile.id`
    controls: Mapping[str, Path] = field(default_factory=dict)  # by source
    control_sizes: Mapping[str, Size] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OrderedPicture:
    picture: PictureTask
    prompt_index: int
    stack: Stack
    step: int | None  # of the save, if just one job is used or its steps are compared


def local_files(
    settings: Settings,
    checked: CheckedGeneration,
    fetched: Mapping[str, Path] | None = None,
    *,
    runs_elsewhere: bool = False,
) -> LocalFiles:
    """Find the files that the request names by a path, add those that are `fetched`, and decode the controls.

    If the request `runs_elsewhere`, a path that does not exist here is left for the worker to check.
    """

    def find(sources: list[str]) -> dict[str, Path]:
        paths = {source: absolute_path(source) for source in sources if not (is_data_uri(source) or is_link(source))}
        found = {source: path for source, path in paths.items() if not runs_elsewhere or os.path.lexists(path)}
        return found | {source: fetched[source] for source in sources if fetched and source in fetched}

    controls = find(checked.params.controls)
    return LocalFiles(
        loras=find([file.id for file in checked.lora_files]),
        controls=controls,
        control_sizes={source: _probe(source, path, settings.limits.pixels) for source, path in controls.items()},
    )


def control_title(source: str) -> str:
    """Return what messages call a control picture."""
    return "An inline ctrl_img" if is_data_uri(source) else f"The {param_name('ctrl_img')} {label(source)}"


def order_pictures(checked: CheckedGeneration, files: LocalFiles, folder: Path) -> list[OrderedPicture]:
    """List the pictures by prompt, then strength, then step, then seed. Raise if they have too many pixels."""
    params = checked.params
    ordered: list[OrderedPicture] = []
    for index, prompt in enumerate(params.prompts):
        shared = _shared_settings(checked, prompt, files)
        seeds = [prompt.seed] if prompt.seed is not None else params.seed or [checked.defaults.seed]
        for strength, stack, seed in itertools.product(params.strength or [1.0], checked.stacks, seeds):
            request = PreviewRequest(**shared, strength=strength, seed=seed)
            steps = [lora.step for lora in stack if lora.step is not None]
            step = steps[0] if len(steps) == 1 or params.step else None
            picture = PictureTask(
                request=request,
                loras=_with_paths(stack, files),
                path=folder / (_stem(len(ordered) + 1, request, stack, step) + suffix_for(request)),
                metadata={"step": step} if step else {},
            )
            ordered.append(OrderedPicture(picture=picture, prompt_index=index, stack=stack, step=step))
    _check_pixels([math.prod(each.picture.shape) for each in ordered])
    return ordered


def _probe(source: str, path: Path, most_pixels: int) -> Size:
    title = control_title(source)
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise JobError("invalid_request", f"{title} is not a file. Correct the path, or give a link or a data URI.")
    try:
        return start_picture.probe_size(path, most_pixels)
    except images.TooLargeError as error:
        raise JobError("invalid_request", f"{title} {error}.") from None
    except Exception:  # decoders raise whatever they like on damaged data
        raise JobError("invalid_request", f"{title} is not a picture that can be read. Give another file.") from None


def _shared_settings(checked: CheckedGeneration, prompt: GeneratePrompt, files: LocalFiles) -> dict[str, Any]:
    """Return the fields of a `PreviewRequest` that all of a prompt's pictures share."""
    params = checked.params
    defaults = checked.defaults

    def filled(text: str) -> str:
        return text if checked.trigger_word is None else fill_trigger(text, checked.trigger_word)

    width, height = _size(checked, prompt, files)
    frames = prompt.num_frames or params.num_frames or defaults.num_frames
    return {
        "prompt": filled(prompt.prompt),
        "negative": filled(_first_set(prompt.neg, params.neg, default="")),
        "width": width,
        "height": height,
        "frames": checked.model.spec.latent.fit_frames(frames),
        "fps": prompt.fps or params.fps or defaults.fps,
        "guidance": _first_set(prompt.guidance_scale, params.guidance_scale, default=defaults.guidance_scale),
        "steps": prompt.sample_steps or params.sample_steps or defaults.sample_steps,
        "controls": tuple(files.controls.get(source, _ABSENT) for source in prompt.controls),
        "shift": checked.distilled.shift if checked.distilled else None,
    }


def _first_set(*values: _T | None, default: _T) -> _T:
    return next((value for value in values if value is not None), default)


def _size(checked: CheckedGeneration, prompt: GeneratePrompt, files: LocalFiles) -> Size:
    """Return the given sides, rounded down. A missing side follows the first control's aspect, or the model's."""
    model = checked.model
    multiple = model.preview_multiple or model.spec.latent.token_side
    aspect = checked.defaults.aspect
    derived_multiple = multiple
    if prompt.controls and prompt.controls[0] in files.control_sizes:
        control_width, control_height = files.control_sizes[prompt.controls[0]]
        aspect = control_width / control_height
        if model.controls:  # as the stock pipelines round it
            derived_multiple = math.lcm(multiple, model.controls.side_multiple)

    def fitted(given: int | None, derived: float) -> int:
        if given:
            return max(1, given // multiple) * multiple
        return max(1, round(min(derived, _MAX_SIDE) / derived_multiple)) * derived_multiple

    width = prompt.width or checked.params.width
    height = prompt.height or checked.params.height
    exact_width = width or (height * aspect if height else math.sqrt(checked.defaults.area * aspect))
    return fitted(width, exact_width), fitted(height, exact_width / aspect)


def _with_paths(stack: Stack, files: LocalFiles) -> tuple[AppliedLora, ...]:
    loras = []
    for lora in stack:
        paths = {component: files.loras.get(file.id, _ABSENT) for component, file in lora.files.items()}
        loras.append(AppliedLora(name=lora.name, files=paths, strength=lora.strength))
    return tuple(loras)


def _stem(number: int, request: PreviewRequest, stack: Stack, step: int | None) -> str:
    """Name a file as in 003_strength0.8_step1500_seed42."""
    parts = [f"{number:03d}"]
    if stack:
        parts.append(f"strength{request.strength:g}")
    if step:
        parts.append(f"step{step}")
    return "_".join([*parts, f"seed{request.seed}"])


def _check_pixels(pixels: list[int]) -> None:
    sizes = f"{param_name('width')}, {param_name('height')} or {param_name('num_frames')}"
    if max(pixels) > _MAX_PICTURE_PIXELS:
        raise JobError(
            "invalid_request",
            f"A clip has {max(pixels) / 1e6:,.0f} megapixels in all its frames, over the limit of "
            f"{_MAX_PICTURE_PIXELS / 1e6:,.0f}. Lower {sizes}.",
        )
    if sum(pixels) > _MAX_REQUEST_PIXELS:
        raise JobError(
            "invalid_request",
            f"The request asks for {sum(pixels) / 1e6:,.0f} megapixels, over the limit of "
            f"{_MAX_REQUEST_PIXELS / 1e6:,.0f}. Split it into several requests, or lower {sizes}.",
        )
