"""Latents as the token sequence that FLUX and Qwen-Image take."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def grid(latent_shape: Sequence[int]) -> tuple[int, int]:
    """Count the rows and columns of 2x2 patches."""
    return latent_shape[-2] // 2, latent_shape[-1] // 2


def pack(latents: Tensor) -> Tensor:
    """Rearrange (batch, channels, 1, height, width) to (batch, rows * columns, (channel, dy, dx))."""
    return F.pixel_unshuffle(latents.squeeze(2), 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, latent_shape: Sequence[int]) -> Tensor:
    return F.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, grid(latent_shape)), 2).unsqueeze(2)


def unit_timestep(levels: Tensor, like: Tensor) -> Tensor:
    """Round noise levels as the stock pipelines do: multiply by 1000, cast to the model's dtype, then divide."""
    return (levels * 1000).to(like.dtype) / 1000
