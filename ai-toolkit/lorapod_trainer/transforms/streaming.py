"""Keeping an encoder's Linear weights on the host, and copying each to the device only while its layer runs.

The encoder then needs little more VRAM than its embeddings take, so it can run beside a transformer that fills the GPU.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.transforms.offloading import host_memory
from lorapod_trainer.transforms.quantising import quantised


def move_streamed(model: nn.Module, qtype: str | None, device: torch.device) -> None:
    """Move a model from the host to the device, except for its Linear weights. With `qtype` those are quantised."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        layer: Any = model.get_submodule(name)
        # The new parameter unties an output head from the embeddings.
        layer.weight = nn.Parameter(layer.weight.to(device) if qtype else layer.weight, requires_grad=False)
        frozen = quantised(layer, qtype)
        weight = _HostWeight(frozen, device)
        frozen.register_forward_pre_hook(weight.bring)
        frozen.register_forward_hook(weight.drop, always_call=True)
        model.set_submodule(name, frozen)
    model.to(device)


class _HostWeight:
    """A layer's packed weight on the host. Between uses the layer has empty tensors of the right device and dtype."""

    def __init__(self, layer: FrozenLinear, device: torch.device) -> None:
        self._device = device
        self._buffers = [host_memory(tensor.nbytes, pinned=device.type == "cuda") for tensor in layer.packed]
        self._copies: list[Tensor] = [
            buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            for buffer, tensor in zip(self._buffers, layer.packed, strict=True)
        ]
        self.drop(layer)

    def bring(self, layer: Any, *_: Any) -> None:
        for tensor, copy in zip(layer.packed, self._copies, strict=True):
            tensor.data = copy.to(self._device, non_blocking=True)

    def drop(self, layer: Any, *_: Any) -> None:
        for tensor in layer.packed:
            tensor.data = torch.empty(0, dtype=tensor.dtype, device=self._device)
