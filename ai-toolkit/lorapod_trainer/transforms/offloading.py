"""Keeping blocks' frozen weights on the host, and copying them to the device just ahead of their use.

Blocks share slots on the device. A block's weights are views of its slot for good, so autograd and compiled
code need not know. Nothing is ever copied back, as nothing in a slot changes.
"""

import collections
import functools
import mmap
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lorapod.core import errors
from lorapod.core.errors import JobError
from lorapod.formats.plan import STREAM_SLOTS, offloaded
from lorapod_trainer.layers.linear import FrozenLinear

_ALIGNMENT = 256  # bytes, as fast kernels need


@dataclass(eq=False)
class _Slot:
    memory: Tensor
    tenant: Tensor | None = None
    filled: Any = None  # the event of its last copy


@dataclass(frozen=True)
class _Tenant:
    slot: _Slot
    host: Tensor

    @property
    def is_in(self) -> bool:
        return self.slot.tenant is self.host


class Offloading:
    def __init__(self, device: torch.device, blocks: int, count: int, *, experts_share: bool) -> None:
        """`count` of each expert's `blocks` are streamed. If `experts_share`, so is the rest at each switch."""
        self._device = device
        self._api: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._stream = self._api.Stream()
        self._slot_names = {index: f"block {index}" for index in range(blocks) if experts_share}
        self._slot_names |= {index: f"stream {n % STREAM_SLOTS}" for n, index in enumerate(offloaded(blocks, count))}
        self._parked: dict[nn.Module, tuple[str, Tensor, list[tuple[Tensor, int, torch.Size]]]] = {}

    def park(self, index: int, block: nn.Module) -> None:
        """Move a block that has just been loaded to the host, if it is one of those that go there."""
        if index not in self._slot_names:
            return
        weights = [tensor for layer in block.modules() if isinstance(layer, FrozenLinear) for tensor in layer.packed]
        layout, size = [], 0
        for weight in weights:
            layout.append((weight, size, weight.shape))
            size += -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        host = _host_memory(size, pinned=self._device.type == "cuda")
        for weight, start, shape in layout:
            _view(host, start, shape, weight.dtype).copy_(weight)
            weight.data = weight.new_empty(0)
        self._parked[block] = (self._slot_names[index], host, layout)

    def install(self, blocks: Sequence[Sequence[nn.Module]]) -> None:
        """Once all are parked. `blocks` has those of each expert."""
        sizes: dict[str, int] = collections.defaultdict(int)
        for name, host, _ in self._parked.values():
            sizes[name] = max(sizes[name], len(host))
        slots = {name: _Slot(torch.empty(size, dtype=torch.uint8, device=self._device)) for name, size in sizes.items()}
        tenants = {}
        for block, (name, host, layout) in self._parked.items():
            tenants[block] = _Tenant(slots[name], host)
            for weight, start, shape in layout:
                weight.data = _view(slots[name].memory, start, shape, weight.dtype)
        for own in blocks if tenants else ():
            row = [tenants.get(block) for block in own]
            for index, block in enumerate(own):
                block.register_forward_pre_hook(functools.partial(self._enter, row[index:]))
                block.register_forward_hook(functools.partial(self._await_backward, row[index::-1]))

    def _await_backward(self, coming: list[_Tenant | None], block: nn.Module, inputs: Any, outputs: Any) -> None:
        """Autograd runs its nodes in reverse order of their making, so blocks' backward passes never mix."""
        for output in tree_leaves(outputs):
            if output.requires_grad:
                output.register_hook(functools.partial(self._enter, coming))

    def _enter(self, coming: list[_Tenant | None], *_: Any) -> None:
        """`coming` is the block that runs now, and then those that follow it in this pass."""
        if now := coming[0]:
            self._fill(now)
            self._api.current_stream(self._device).wait_event(now.slot.filled)
        needed = set()
        for tenant in filter(None, coming):
            if not tenant.is_in:
                if tenant.slot not in needed:
                    self._fill(tenant)
                return
            needed.add(tenant.slot)

    def _fill(self, tenant: _Tenant) -> None:
        if not tenant.is_in:
            self._stream.wait_stream(self._api.current_stream(self._device))  # for the last tenant's kernels
            with self._api.stream(self._stream):
                tenant.slot.memory[: len(tenant.host)].copy_(tenant.host, non_blocking=True)
            tenant.slot.tenant, tenant.slot.filled = tenant.host, self._stream.record_event()


def _view(memory: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def _host_memory(size: int, *, pinned: bool) -> Tensor:
    """Pinned where it lies: torch's own pinned memory is rounded up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if pinned:
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)):
            raise JobError("out_of_memory", f"No more RAM could be pinned for offloading. {errors.OUT_OF_RAM}")
        weakref.finalize(memory, _unpin, memory.data_ptr(), pages).atexit = False
    return memory


def _unpin(address: int, pages: mmap.mmap) -> None:
    """`pages` is only held until then."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
