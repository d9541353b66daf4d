"""Latents as the token sequence that FLUX and Qwen-Image take."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def grid(latent_shape: Sequence[int]) -> tuple[int, int]:
    """Rows and columns of 2x2 patches."""
    return latent_shape[-2] // 2, latent_shape[-1] // 2


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, 1, height, width) -> (batch, rows * columns, (channel, dy, dx))"""
    return F.pixel_unshuffle(latents.squeeze(2), 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, latent_shape: Sequence[int]) -> Tensor:
    return F.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, grid(latent_shape)), 2).unsqueeze(2)


def unit_timestep(levels: Tensor, like: Tensor) -> Tensor:
    """The level itself, rounded as the stock pipelines round it: they cast 1000 s, then divide."""
    return (levels * 1000).to(like.dtype) / 1000
