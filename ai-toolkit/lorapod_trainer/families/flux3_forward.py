"""FLUX.3's forward pass, around diffusers' own blocks.

It computes what the stock pass does. But it can mask padded text, which the stock pass cannot, and it computes each
modulation once for an item instead of once for every token.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapod_trainer.families.processors import Rotation, project_heads, rotate
from lorapod_trainer.layers.attention import Attention, Padding


@dataclass(frozen=True)
class _Positions:
    """Where a sequence's tokens are. The blocks hand this to their processor in place of the rotary tables."""

    rotation: Rotation
    padding: Padding | None


@dataclass(frozen=True)
class _Stream:
    """The target, the controls or the text, as it enters the joint blocks."""

    tokens: Tensor  # (batch, tokens, width)
    modulation: Tensor  # (batch, 1, 3 * width)
    rotation: Rotation


class Flux3Processor:
    """The processor for all blocks. Queries and keys are normalised and rotated in fp32."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(self, attn: Any, hidden_states: Tensor, attention_mask: None, positions: _Positions) -> Tensor:
        norms = (lambda query: attn.norm_q(query.float()), lambda key: attn.norm_k(key.float()))
        query, key, value = project_heads(attn, (attn.to_q, attn.to_k, attn.to_v), norms, hidden_states)
        query = rotate(query, positions.rotation).to(value.dtype)
        key = rotate(key, positions.rotation).to(value.dtype)
        return attn.to_out[0](self._attention(query, key, value, positions.padding).flatten(2))


def forward(
    transformer: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    image_cond_hidden_states: Tensor | None = None,
    image_cond_ids: Tensor | None = None,
    attention_kwargs: dict[str, Tensor] | None = None,
    return_dict: bool = False,
) -> tuple[Tensor]:
    """Take the stock arguments, and return the target's velocity. `attention_kwargs` may hold a `text_mask`."""
    dtype = hidden_states.dtype
    text_mask = (attention_kwargs or {}).get("text_mask")
    noisy_time = _embed_time(transformer, timestep, dtype)
    clean_time = _embed_time(transformer, torch.zeros_like(timestep), dtype)

    def run_alone(name: str, blocks: Any, tokens: Tensor, ids: Any, time: Tensor, padding: Padding | None) -> _Stream:
        activated = F.silu(time)
        modulation = transformer.early_stream_modulations[name](activated)
        positions = _Positions(transformer.pos_embed(ids), padding)
        for block in blocks:
            tokens = block(tokens, modulation, positions)
        return _Stream(tokens, transformer.single_stream_modulations[name](activated), positions.rotation)

    def run_image(name: str, latents: Tensor, ids: Any, time: Tensor) -> _Stream:
        padding = None if text_mask is None else _no_padding(latents)
        tokens = transformer.x_embedders[name](latents)
        return run_alone(name, transformer.mode_blocks[name], tokens, ids, time, padding)

    def text_padding(image_tokens: int) -> Padding | None:
        return None if text_mask is None else Padding.of(text_mask, image_tokens, dtype)

    # The target goes first. These blocks share a compiled graph, whose kernels are tuned for the first size it sees.
    images = [run_image("image", hidden_states, img_ids, noisy_time)]
    if image_cond_hidden_states is not None:
        images.append(run_image("image_cond", image_cond_hidden_states, image_cond_ids, clean_time))
    embedded_text = transformer.context_embedder(encoder_hidden_states)
    text = run_alone("txt", transformer.txt_mode_blocks, embedded_text, txt_ids, clean_time, text_padding(0))

    padding = text_padding(sum(image.tokens.shape[1] for image in images))
    target = _run_jointly(transformer, images, text, padding)[:, : hidden_states.shape[1]]
    return (transformer.proj_out(transformer.norm_out(target, noisy_time)),)


def _run_jointly(transformer: Any, images: list[_Stream], text: _Stream, padding: Padding | None) -> Tensor:
    """Run the joint blocks, and return the tokens of the target and then of the controls."""
    image_tokens = torch.cat([image.tokens for image in images], dim=1)
    image_modulation = torch.cat([image.modulation.expand(-1, image.tokens.shape[1], -1) for image in images], dim=1)
    cosines, sines = (torch.cat(parts) for parts in zip(*(stream.rotation for stream in (*images, text)), strict=True))
    positions = _Positions((cosines, sines), padding)
    text_tokens = text.tokens
    for block in transformer.single_transformer_blocks:
        # A block treats its two streams alike, and puts the "encoder" one first. The images take that place, so that
        # the text's padding is at the end of the sequence.
        image_tokens, text_tokens = block(
            hidden_states=text_tokens,
            encoder_hidden_states=image_tokens,
            temb_mod=text.modulation,
            temb_mod_context=image_modulation,
            image_rotary_emb=positions,
        )
    return image_tokens


def _embed_time(transformer: Any, timestep: Tensor, dtype: torch.dtype) -> Tensor:
    """Embed noise levels of shape (batch,) as (batch, 1, width)."""
    sinusoids = transformer.time_proj(timestep.to(dtype) * 1000)
    return transformer.timestep_embedder(sinusoids.to(dtype))[:, None]


def _no_padding(tokens: Tensor) -> Padding:
    """Describe tokens that are all real. With this, their blocks use the same backend and graph as the text's."""
    items, count = tokens.shape[:2]
    boundaries = torch.arange(0, (items + 1) * count, count, dtype=torch.int32, device=tokens.device)
    return Padding(tokens.new_zeros(items, count)[:, None, None], boundaries)
