"""Converting between pictures and latents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lorapod.data.views import View
from lorapod_trainer.families import Family


def read_pixels(view: View) -> Tensor:
    """Decode a view to values from 0 to 255, shaped (frames, height, width, rgb). A mask has no last axis."""
    pixels = torch.from_numpy(np.stack([np.asarray(frame) for frame in view.read()]))
    if not view.grey_frames:
        return pixels
    # Mid-grey must become exactly 0, and no uint8 does. fp16 holds 127.5 and every whole value exactly.
    grey = torch.full((view.grey_frames, *pixels.shape[1:]), 127.5, dtype=torch.float16)
    return torch.cat([pixels.half(), grey])


def to_latents(family: Family, vae: Any, items: Sequence[Tensor]) -> Tensor:
    """Encode results of `read_pixels` that have one shape, as one batch."""
    pixels = torch.stack(list(items)).to(family.device)
    pixels = pixels.permute(0, 4, 1, 2, 3).contiguous()  # (batch, rgb, frames, height, width)
    pixels = pixels.float().div_(127.5).sub_(1)
    return family.encode_pixels(vae, pixels.to(family.vae_dtype))


def to_frames(family: Family, vae: Any, latents: Tensor) -> list[Image.Image]:
    """Decode a batch of one item. A picture has one frame."""
    pixels = family.decode_latents(vae, latents)[0].float()  # (rgb, frames, height, width)
    if not pixels.isfinite().all():
        raise ArithmeticError("the generated pixels are NaN or infinite")
    pixels = ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte()
    return [Image.fromarray(frame) for frame in pixels.permute(1, 2, 3, 0).cpu().numpy()]
