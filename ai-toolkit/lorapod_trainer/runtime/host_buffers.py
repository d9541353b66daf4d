"""Copies of tensors on the host, for a save that is written while training goes on."""

import torch
from torch import Tensor


class HostCopies:
    """Keeps its memory from one save to the next: filling new pages takes many times as long as the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def copy(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """It overwrites the last copy of that name."""
        buffer, dtype = self._buffers.get(name), dtype or tensor.dtype
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, dtype):
            buffer = self._buffers[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        return buffer.copy_(tensor.detach())
