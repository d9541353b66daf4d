"""Attention through one chosen backend, with or without padded text."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from lorapod.formats.plan import AttentionBackend
from lorapod_trainer.layers.selective import with_kept_attention

_SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "varlen": SDPBackend.FLASH_ATTENTION,  # for a call that has no padding
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# For work that is too small to repay cuDNN, which spends about a second on a plan for each new length.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Padding:
    """Which tokens at the end of each item are padding, in the two forms that backends take."""

    bias: Tensor  # (batch, 1, 1, tokens): 0 for a real token, and minus infinity for padding
    # (2 * batch + 1,): where each sequence starts if the items are joined, and their padding counts as sequences.
    boundaries: Tensor
    query_boundaries: Tensor | None = None  # the same for the queries, if they are fewer than the keys

    @classmethod
    def of(
        cls, text_mask: Tensor, image_tokens: int, dtype: torch.dtype, *, image_queries: int | None = None
    ) -> "Padding":
        """Describe the padding of a text that follows the image. `text_mask` is (batch, text tokens).

        `image_queries` counts the queries before the text's, if not all image tokens have one. Nothing is read back
        from the GPU.
        """
        is_real = F.pad(text_mask.bool(), (image_tokens, 0), value=True)
        bias = torch.zeros_like(is_real, dtype=dtype).masked_fill_(~is_real, -torch.inf)
        query_boundaries = None
        if image_queries is not None and image_queries < image_tokens:
            query_boundaries = _boundaries(is_real[:, image_tokens - image_queries :])
        return cls(bias[:, None, None], _boundaries(is_real), query_boundaries)


def _boundaries(is_real: Tensor) -> Tensor:
    lengths = torch.stack([is_real.sum(1), (~is_real).sum(1)], dim=1).flatten()
    return F.pad(lengths.cumsum(0), (1, 0)).int()


class Attention:
    """Attention through one backend. All blocks share an instance, so the backend can be changed in one place."""

    def __init__(self, backend: AttentionBackend | None = None) -> None:
        self.backend = backend  # None leaves the choice to torch

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, padding: Padding | None = None) -> Tensor:
        """Compute attention on tensors of (batch, tokens, heads, head width). No real token attends to padding."""
        return with_kept_attention(self._attend, query, key, value, padding)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, padding: Padding | None) -> Tensor:
        if self.backend == "varlen" and padding is not None:
            return _as_sequences(query, key, value, padding)
        bias = padding.bias if padding else None
        if self.backend is None:
            return _scaled_dot_product(query, key, value, bias)
        with sdpa_kernel(_SDPA_BACKENDS[self.backend]):
            return _scaled_dot_product(query, key, value, bias)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Let a few queries attend to the keys up to their own. Eager selective blocks compute this again.

    If only some keys have a query, `bias` is (queries, keys), with minus infinity for each query's later keys. The
    job's backend may take no bias, and cuDNN would build a plan for each shape, so torch chooses among the others.
    """
    with sdpa_kernel(WITHOUT_CUDNN):
        return _scaled_dot_product(query, key, value, bias, is_causal=bias is None)


def _as_sequences(query: Tensor, key: Tensor, value: Tensor, padding: Padding) -> Tensor:
    """Let each item's padding attend to itself alone. That needs no mask, which the fastest kernels do not take."""
    items, queries = query.shape[:2]
    keys = key.shape[1]
    query_boundaries = padding.boundaries if padding.query_boundaries is None else padding.query_boundaries
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    output = varlen_attn(query, key, value, query_boundaries, padding.boundaries, queries, keys)
    assert isinstance(output, Tensor)
    return output.unflatten(0, (items, queries))


def _scaled_dot_product(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, is_causal: bool = False
) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, is_causal=is_causal)
    return output.transpose(1, 2)
