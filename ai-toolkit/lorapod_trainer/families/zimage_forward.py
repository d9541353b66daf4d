"""Z-Image's forward pass, around diffusers' own layers.

The stock pass works item by item, and its shapes follow each caption's length. This one computes the same for a whole
batch. It reads the captions' lengths from a mask on the device, so one CUDA graph serves all captions.

The sequence has five parts: image, filler, caption, filler, padding. Fillers are learned tokens that bring the image
and the caption each to a multiple of 32, and they count as real tokens. Padding is lorapod's own, and is masked.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lorapod.models.zimage import SPEC
from lorapod_trainer.families import patches
from lorapod_trainer.families.processors import Rotation, project_heads, rotate
from lorapod_trainer.layers.attention import WITHOUT_CUDNN, Attention, Padding

_PATCH_KEY = "2-1"  # of the embedder and the head for patches of 2x2 latents and one frame


def filled_length(tokens: Any) -> Any:
    """Return the length of an image or a caption with its filler. `tokens` is a number, or a tensor of numbers."""
    return tokens + -tokens % SPEC.latent.token_multiple


class ZImageProcessor:
    """The attention processor. A block hands on its mask unread, so the mask can be a `Padding`."""

    SHARED_INPUTS = (("attention.to_q", "attention.to_k", "attention.to_v"),)

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Padding | None,
        freqs_cis: Rotation,
    ) -> Tensor:
        layers = (attn.to_q, attn.to_k, attn.to_v)
        query, key, value = project_heads(attn, layers, (attn.norm_q, attn.norm_k), hidden_states)
        output = self._attention(rotate(query, freqs_cis), rotate(key, freqs_cis), value, attention_mask)
        return attn.to_out[0](output.flatten(2))


class Forward:
    """A replacement for the `forward` of one ZImageTransformer2DModel."""

    def __init__(self, transformer: Any, device: torch.device) -> None:
        self._transformer = transformer
        config = transformer.config
        # Angles are computed in each pass. The stock tables end at `axes_lens`, which a long picture can exceed.
        self._frequencies = [
            config.rope_theta ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
            for width in config.axes_dims
        ]

    def __call__(
        self,
        x: list[Tensor],
        t: Tensor,
        cap_feats: list[Tensor],
        return_dict: bool = False,
        text_mask: Tensor | None = None,
    ) -> tuple[list[Tensor]]:
        """Take the stock pass's arguments, with items of one shape. `text_mask` is 1 for a caption's real rows."""
        transformer = self._transformer
        latents = torch.stack(x)
        time = transformer.t_embedder(t * transformer.t_scale)
        image = self._embed_image(latents)
        text, text_lengths = self._embed_text(torch.stack(cap_feats), text_mask)
        image_tokens = image.shape[1]
        text_tokens = text.shape[1]
        cosines, sines = self._rotation(_positions(patches.grid(latents.shape), text_lengths, text_tokens))

        text_padding = None
        padding = None
        if text_mask is not None:
            is_attended = torch.arange(text_tokens, device=text.device) < text_lengths[:, None]
            text_padding = Padding.of(is_attended, 0, text.dtype)
            padding = Padding.of(is_attended, image_tokens, text.dtype)

        # Nothing before the main blocks is trained, so the refiners keep nothing for the backward pass.
        with sdpa_kernel(WITHOUT_CUDNN):
            for block in transformer.noise_refiner:
                image = block(image, None, (cosines[:, :image_tokens], sines[:, :image_tokens]), time)
            for block in transformer.context_refiner:
                text = block(text, text_padding, (cosines[:, image_tokens:], sines[:, image_tokens:]))

        hidden = torch.cat([image, text], dim=1)
        del image, text
        for block in transformer.layers:
            hidden = block(hidden, padding, (cosines, sines), time)
        tokens = transformer.all_final_layer[_PATCH_KEY](hidden[:, : SPEC.latent.tokens_in(latents.shape)], time)
        return (list(_unpack(tokens, latents.shape)),)

    def _embed_image(self, latents: Tensor) -> Tensor:
        """Return the image's tokens and its filler: (batch, tokens, width)."""
        image = self._transformer.all_x_embedder[_PATCH_KEY](_pack(latents))
        items, tokens, _ = image.shape
        filler = self._transformer.x_pad_token.expand(items, filled_length(tokens) - tokens, -1)
        return torch.cat([image, filler], dim=1)

    def _embed_text(self, rows: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the text's tokens, and each caption's length with its filler. Padding gets the filler's value."""
        if mask is None:
            mask = rows.new_ones(rows.shape[:2], dtype=torch.long)
        missing = filled_length(rows.shape[1]) - rows.shape[1]
        text = self._transformer.cap_embedder(F.pad(rows, (0, 0, 0, missing)))
        is_caption = F.pad(mask, (0, missing)).bool().unsqueeze(2)
        return torch.where(is_caption, text, self._transformer.cap_pad_token), filled_length(mask.sum(1))

    def _rotation(self, positions: Tensor) -> Rotation:
        """Turn positions of (batch, tokens, axes) into tables of (batch, tokens, 1, head width)."""
        by_axis = zip(positions.split(1, dim=2), self._frequencies, strict=True)
        angles = torch.cat([position * frequencies for position, frequencies in by_axis], dim=2).float()
        angles = angles.repeat_interleave(2, dim=2).unsqueeze(2)
        return angles.cos(), angles.sin()


def _positions(grid: tuple[int, int], text_lengths: Tensor, text_tokens: int) -> Tensor:
    """Return each token's (order, row, column), as (batch, tokens, 3).

    The text's order counts from 1. The whole image has the order that follows the caption's filler. The image's own
    filler is at (0, 0, 0).
    """
    device = text_lengths.device
    rows, columns = (torch.arange(count, device=device) for count in grid)
    axes = torch.meshgrid(text_lengths + 1, rows, columns, indexing="ij")
    image = torch.stack(axes, dim=-1).flatten(1, 2)
    image = F.pad(image, (0, 0, 0, filled_length(image.shape[1]) - image.shape[1]))
    text = F.pad(torch.arange(1, text_tokens + 1, device=device).unsqueeze(1), (0, 2))
    return torch.cat([image, text.expand(len(image), -1, -1)], dim=1)


def _pack(latents: Tensor) -> Tensor:
    """Rearrange latents to (batch, rows * columns, (dy, dx, channel)). FLUX has the channel first."""
    return patches.pack(latents).unflatten(2, (latents.shape[1], -1)).transpose(2, 3).flatten(2)


def _unpack(tokens: Tensor, latent_shape: Sequence[int]) -> Tensor:
    return patches.unpack(tokens.unflatten(2, (-1, latent_shape[1])).transpose(2, 3).flatten(2), latent_shape)
