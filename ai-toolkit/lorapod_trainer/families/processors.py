"""Attention processors for diffusers' blocks.

They compute what the stock ones do. But query, key and value share their matrix products, the job chooses the
attention backend, and rotary embeddings use real numbers, which the compiler can fuse.
"""

from typing import Any

import torch
from torch import Tensor

from lorapod_trainer.layers.attention import Attention, Padding
from lorapod_trainer.layers.lora import project

Rotation = tuple[Tensor, Tensor]  # cosines and sines, with each repeated for both features of its pair


def real_rotation(table: Tensor) -> Rotation:
    """Split a complex rotary table into its cosines and sines."""
    cosines, sines = (part.repeat_interleave(2, dim=-1) for part in torch.view_as_real(table).unbind(-1))
    return cosines, sines


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply rotary embeddings to (batch, tokens, heads, head width). Neighbouring features form a pair.

    A table has one row for each token. If the items' positions differ, it is (batch, tokens, 1, head width).
    """
    cosines, sines = (table if table.ndim == x.ndim else table.view(-1, 1, table.shape[-1]) for table in rotation)
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-second, first], dim=-1).flatten(-2)
    return (x * cosines + turned * sines).to(x.dtype)


class JointProcessor:
    """The processor for blocks in which image and text attend to each other."""

    SHARED_INPUTS = (("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"))

    def __init__(self, attention: Attention, *, text_first: bool) -> None:
        self._attention = attention
        self._text_first = text_first

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: None,
        image_rotary_emb: Rotation,
        encoder_hidden_states_mask: None = None,
        padding: Padding | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over both streams. With no `encoder_hidden_states`, the block has joined the two streams itself."""
        streams = [project_heads(attn, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k), hidden_states)]
        if encoder_hidden_states is None:
            return self._attend(*streams[0], image_rotary_emb, padding)
        layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
        streams.append(project_heads(attn, layers, (attn.norm_added_q, attn.norm_added_k), encoder_hidden_states))
        order = slice(None, None, -1 if self._text_first else 1)
        query, key, value = (torch.cat(parts, dim=1) for parts in zip(*streams[order], strict=True))
        output = self._attend(query, key, value, image_rotary_emb, padding)
        lengths = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
        image, text = output.split(lengths[order], dim=1)[order]
        return attn.to_out[0](image), attn.to_add_out(text)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, padding: Padding | None) -> Tensor:
        return self._attention(rotate(query, rotation), rotate(key, rotation), value, padding).flatten(2)


def project_heads(
    attn: Any, layers: tuple[Any, ...], norms: tuple[Any, Any], x: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Project one stream to its query, key and value, each (batch, tokens, heads, head width)."""
    query, key, value = (output.unflatten(-1, (attn.heads, -1)) for output in project(layers, x))
    return norms[0](query), norms[1](key), value


class CrossProcessor:
    """The processor for blocks in which the image attends to itself in one layer, and to the text in another."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: None,
        rotary_emb: Rotation | None,
    ) -> Tensor:
        if encoder_hidden_states is None:
            query, key, value = project((attn.to_q, attn.to_k, attn.to_v), hidden_states)
        else:
            query = attn.to_q(hidden_states)
            key, value = project((attn.to_k, attn.to_v), encoder_hidden_states)
        query, key, value = (x.unflatten(-1, (attn.heads, -1)) for x in (attn.norm_q(query), attn.norm_k(key), value))
        if rotary_emb is not None:
            query = rotate(query, rotary_emb)
            key = rotate(key, rotary_emb)
        return attn.to_out[0](self._attention(query, key, value).flatten(2))
