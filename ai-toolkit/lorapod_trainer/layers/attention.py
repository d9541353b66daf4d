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

    @classmethod
    def of(cls, text_mask: Tensor, image_tokens: int, dtype: torch.dtype) -> "Padding":
        """Describe the padding of a text that follows the image. `text_mask` is (batch, text tokens).

        Nothing is read back from the GPU.
        """
        is_real = F.pad(text_mask.bool(), (image_tokens, 0), value=True)
        bias = torch.zeros_like(is_real, dtype=dtype).masked_fill_(~is_real, -torch.inf)
        lengths = torch.stack([is_real.sum(1), (~is_real).sum(1)], dim=1).flatten()
        return cls(bias[:, None, None], F.pad(lengths.cumsum(0), (1, 0)).int())


class Attention:
    """Attention through one backend. All blocks share an instance, so the backend can be changed in one place."""

    def __init__(self, backend: AttentionBackend | None = None) -> None:
        self.backend = backend  # None leaves the choice to torch

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, padding: Padding | None = None) -> Tensor:
        """Compute attention on tensors of (batch, tokens, heads, head width). No real token attends to padding."""
        return with_kept_attention(self._attend, query, key, value, padding)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, padding: Padding | None) -> Tensor:
        if self.backend == "varlen":
            assert padding is not None, "the varlen backend is only chosen for padded text"
            return _as_sequences(query, key, value, padding)
        if self.backend is None:
            return _scaled_dot_product(query, key, value, padding)
        with sdpa_kernel(_SDPA_BACKENDS[self.backend]):
            return _scaled_dot_product(query, key, value, padding)


def _as_sequences(query: Tensor, key: Tensor, value: Tensor, padding: Padding) -> Tensor:
    """Let each item's padding attend to itself alone. That needs no mask, which the fastest kernels do not take."""
    items, tokens = query.shape[:2]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    output = varlen_attn(query, key, value, padding.boundaries, padding.boundaries, tokens, tokens)
    assert isinstance(output, Tensor)
    return output.unflatten(0, (items, tokens))


def _scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, padding: Padding | None) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=padding.bias if padding else None)
    return output.transpose(1, 2)
