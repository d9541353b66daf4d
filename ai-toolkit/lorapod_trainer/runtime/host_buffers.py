"""Copies of tensors on the host, for a save that is written while training continues."""

import torch
from torch import Tensor


class HostCopies:
    """Buffers that are reused from one save to the next. Filling new pages takes many times as long as a copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def copy(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of the tensor on the host. It overwrites the last copy of that name."""
        dtype = dtype or tensor.dtype
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != dtype:
            buffer = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            self._buffers[name] = buffer
        return buffer.copy_(tensor.detach())
