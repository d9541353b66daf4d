"""A forward pass for Qwen-Image-2.1 that never waits for the GPU, and that is right for each item of a batch.

The model reads a prefix and then the target. The prefix is text, with each control's latents in their place within it.
A token attends to the tokens before it, and a picture's tokens also attend to each other.

The stock pass reads that layout back from the GPU, and counts an item's padding in its target's position. Here the
layout follows from the shapes. The blocks get the target first, so that the padding is at the end of the sequence.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapod_trainer.families.processors import Rotation, project_heads, rotate
from lorapod_trainer.layers.attention import Attention, Padding, causal_attention

Grid = tuple[int, int, int]  # a picture's frames, rows and columns of tokens
TOKENS_PER_SLOT = 4  # the text encoder has one slot for 2x2 tokens of a picture
# The template's tokens before the first control, and between two controls.
_FIRST_GAP = 8
_LATER_GAP = 6
_BIAS_ALIGNMENT = 16  # values, as the attention kernel needs for each row


def text_runs(text_tokens: int, controls: int) -> list[int]:
    """Return the lengths of the runs into which the controls cut a text. The last run has the caption."""
    gaps = [_LATER_GAP if index else _FIRST_GAP for index in range(controls)]
    return [*gaps, text_tokens - sum(gaps)]


def interleaved(texts: Sequence[Any], controls: Sequence[Any]) -> list[Any]:
    """Put the runs of text and the controls in the order of the prefix."""
    return [texts[0], *itertools.chain.from_iterable(zip(controls, texts[1:], strict=True))]


@dataclass(frozen=True)
class _Segments:
    """The sequence as the blocks get it."""

    target: int  # tokens
    prefix: list[int]  # the lengths of the runs of text and of the controls between them
    text_bias: Tensor | None  # for `causal_attention`, if there are controls
    padding: Padding | None


class BlockCausalProcessor:
    SHARED_INPUTS = (("attn.to_q", "attn.to_k", "attn.to_v"),)

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(self, attn: Any, hidden_states: Tensor, rotary_emb: Rotation, segments: _Segments, **_: Any) -> Tensor:
        layers = (attn.to_q, attn.to_k, attn.to_v)
        query, key, value = project_heads(attn, layers, (attn.norm_q, attn.norm_k), hidden_states)
        # Each item has positions of its own.
        query, key = (rotate(x.flatten(0, 1), rotary_emb).view(x.shape) for x in (query, key))
        start = segments.target

        # As many queries follow the target's as the text has tokens, so that the padding has some. Their results are
        # dropped. Without controls, this is the plain self-attention that the job's backend was chosen for.
        queries = start + sum(segments.prefix[::2])
        target = self._attention(query[:, :queries], key, value, segments.padding)[:, :start]
        prefix = self._attend_in_prefix(query, key, value, segments)
        return attn.to_out[0](torch.cat([target, *prefix], dim=1).flatten(2))

    def _attend_in_prefix(self, query: Tensor, key: Tensor, value: Tensor, segments: _Segments) -> list[Tensor]:
        """Return the output of each run. The padding comes last, so no real token sees it."""
        start = segments.target
        bias = segments.text_bias
        queries = query[:, start:].split(segments.prefix, dim=1)
        first = start if bias is None else key.shape[1] - bias.shape[1]
        text = causal_attention(torch.cat(queries[::2], dim=1), key[:, first:], value[:, first:], bias)
        controls = []
        for index in range(1, len(queries), 2):
            end = start + sum(segments.prefix[: index + 1])
            controls.append(self._attention(queries[index], key[:, start:end], value[:, start:end]))
        return interleaved(text.split(segments.prefix[::2], dim=1), controls)


def forward(
    transformer: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: list[list[Grid]],
    img_mask: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    return_dict: bool = False,
) -> tuple[Tensor]:
    """Take the stock pass's arguments, and return its output. `img_mask` is not read, as the template decides it."""
    grids = img_shapes[0]
    *control_tokens, target_tokens = map(math.prod, grids)
    slots = [tokens // TOKENS_PER_SLOT for tokens in control_tokens]
    runs = text_runs(encoder_hidden_states.shape[1] - sum(slots), len(slots))

    def without_slots(rows: Tensor) -> Tensor:
        return torch.cat(rows.split(interleaved(runs, slots), dim=1)[::2], dim=1)

    text = transformer.txt_in(without_slots(encoder_hidden_states))
    *controls, target = transformer.img_in(hidden_states).split([*control_tokens, target_tokens], dim=1)
    hidden = torch.cat([target, *interleaved(text.split(runs, dim=1), controls)], dim=1)
    del text, controls, target

    padding = None
    padding_tokens = torch.zeros(len(hidden), dtype=torch.long, device=hidden.device)
    if encoder_hidden_states_mask is not None:
        mask = without_slots(encoder_hidden_states_mask)
        padding = Padding.of(mask, hidden_states.shape[1], hidden.dtype, image_queries=target_tokens)
        padding_tokens = (mask == 0).sum(1)
    prefix = interleaved(runs, control_tokens)
    text_bias = _text_bias(prefix, target_tokens, hidden) if control_tokens else None
    segments = _Segments(target_tokens, prefix, text_bias, padding)
    rotation = _rotation(transformer.pos_embed, _positions(runs, grids, padding_tokens))

    is_target = None
    if transformer.config.causal_condition:  # the prefix is modulated at time 0, by one more row
        timestep = F.pad(timestep, (0, 1))
        is_target = torch.arange(hidden.shape[1], device=hidden.device) < target_tokens
    time = transformer.time_text_embed(timestep, hidden)
    modulation = transformer.modulation(time)
    for block in transformer.transformer_blocks:
        hidden = block(
            hidden_states=hidden,
            modulation=modulation,
            rotary_emb=rotation,
            target_token_mask=is_target,
            segments=segments,
        )
    output = transformer.proj_out(transformer.norm_out(hidden, time, is_target))
    return (output.roll(-target_tokens, dims=1),)


def _text_bias(prefix: Sequence[int], target_tokens: int, like: Tensor) -> Tensor:
    """Hide the later tokens from each text token.

    The columns begin with the target's last few tokens, which are hidden too. That aligns the rows of a padded
    sequence. The attention kernel would copy other rows, and their block would be compiled again.
    """
    extra = target_tokens % _BIAS_ALIGNMENT
    columns = torch.arange(-extra, sum(prefix), device=like.device)
    rows = torch.cat(columns[extra:].split(prefix)[::2])
    is_hidden = (columns < 0) | (columns > rows[:, None])
    return torch.zeros_like(is_hidden, dtype=like.dtype).masked_fill_(is_hidden, -torch.inf)


def _positions(runs: Sequence[int], grids: Sequence[Grid], padding_tokens: Tensor) -> Tensor:
    """Return each token's (frame, row, column) in the blocks' order, as (batch, tokens, 3).

    Text counts up on all three axes. A picture takes the next number as its frame, and is centred on the other two.
    """
    device = padding_tokens.device
    parts = []
    position = 0
    for run, (_, rows, columns) in zip(runs, grids, strict=True):
        parts.append(torch.arange(position, position + run, device=device)[:, None].expand(-1, 3))
        position += run
        axes = [(position, position + 1), (rows // 2 - rows, rows // 2), (columns // 2 - columns, columns // 2)]
        parts.append(torch.cartesian_prod(*(torch.arange(*axis, device=device) for axis in axes)))
        position += max(rows, columns)
    *prefix, target = parts
    positions = torch.cat([target, *prefix]).repeat(len(padding_tokens), 1, 1)
    positions[:, : len(target), 0] -= padding_tokens[:, None]
    return positions


def _rotation(rope: Any, positions: Tensor) -> Rotation:
    """Return the rotary table of all items' tokens, one item after another."""
    angles = []
    for axis, width in zip(positions.flatten(0, 1).unbind(1), rope.axes_dim, strict=True):
        exponents = torch.arange(0, width, 2, device=positions.device) / width
        angles.append(torch.outer(axis, 1 / rope.theta**exponents))
    pairs = torch.cat(angles, dim=1).repeat_interleave(2, dim=1)
    return pairs.cos(), pairs.sin()
