"""The stages from a prompt to a picture or a clip, which previews and `engine.py` share."""

import io
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from lorapod.config.samples import PreviewRequest, control_problem
from lorapod.core.errors import JobError
from lorapod.data.items import Picture
from lorapod.data.media import start_picture
from lorapod.data.media.images import probe_picture
from lorapod.data.views import Controls, Prompt, View
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import Family
from lorapod_trainer.inference.sample import denoise
from lorapod_trainer.model.diffusion_model import DiffusionModel


def encoder_inputs(
    family: Family, request: PreviewRequest, max_pixels: int
) -> tuple[tuple[Prompt, ...], tuple[View, ...]]:
    """Return the prompts for the text encoder, and the control images for the VAE.

    The negative prompt follows the prompt if guidance needs it. This raises if a control image is missing or damaged.
    """
    problem = control_problem(family.model, request)
    if problem:
        raise JobError("invalid_request", problem)
    if family.model.starts_from_picture:
        controls = Controls(for_vae=(_start_clip(request, max_pixels),))
    else:
        pictures = [Picture(path, probe_picture(path, max_pixels).size) for path in request.controls]
        controls = family.control_views(pictures, (request.width, request.height), (False, False))
    texts = [request.prompt]
    if family.model.uses_cfg and request.guidance > 1:
        texts.append(request.negative)
    return tuple(Prompt(text, controls.for_text) for text in texts), controls.for_vae


def _start_clip(request: PreviewRequest, max_pixels: int) -> View:
    """Describe the start picture, cropped as a training clip is, and the mid-grey frames that follow it."""
    (path,) = request.controls
    start_picture.probe_size(path, max_pixels)  # raises if the file is damaged or too large
    return View(
        path=path,
        size=(request.width, request.height),
        frames=(0,) if start_picture.is_clip(path) else (),
        grey_frames=request.frames - 1,
    )


def sample_latents(
    model: DiffusionModel,
    request: PreviewRequest,
    conditionings: Sequence[Conditioning],
    should_stop: Callable[[], bool],
) -> Tensor | None:
    """Run the sampler to its end, or return None if it is stopped. There is one conditioning for each prompt."""
    device = model.family.device
    on_device = [conditioning.map(lambda tensor: tensor.to(device)) for conditioning in conditionings]
    negative = on_device[1] if len(on_device) > 1 else None
    latents = None
    for latents_after_step in denoise(model, request, on_device[0], negative):
        if should_stop():
            return None
        latents = latents_after_step
    return latents


def load_vae(model: DiffusionModel) -> Any:
    """Load the VAE, and make it work in tiles if the plan says so."""
    vae = model.family.load_vae()
    if model.plan.tiled_previews:
        model.family.tile(vae)
    return vae


def image_file(frames: Sequence[Image.Image], suffix: str, fps: float) -> bytes:
    """Return the content of an image file. Several frames make an animation."""
    options: dict[str, Any] = {"quality": 90}
    if len(frames) > 1:
        options |= {"save_all": True, "append_images": frames[1:], "duration": round(1000 / fps)}
    file = io.BytesIO()
    frames[0].save(file, "jpeg" if suffix == "jpg" else suffix, **options)
    return file.getvalue()
