"""Keeping blocks' frozen weights on the host, and copying them to the device just ahead of their use.

Blocks share slots of device memory. A block's weights are permanent views of its slot, so autograd and compiled code
need not know. Nothing is ever copied back, because training does not change frozen weights.
"""

import collections
import functools
import math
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
from lorapod.formats.plan import OFFLOAD_BUFFERS, offloaded_block_indexes
from lorapod_trainer.layers.linear import FrozenLinear

_ALIGNMENT = 256  # bytes, as fast kernels need


@dataclass(eq=False)
class _Slot:
    """Device memory that holds the weights of one block at a time."""

    memory: Tensor
    content: Tensor | None = None  # the host buffer that was last copied into it
    copied: Any = None  # the event that marks the end of that copy


@dataclass(frozen=True)
class _WeightPosition:
    """Where a weight lies in its block's buffer."""

    weight: Tensor
    offset: int  # in bytes
    shape: torch.Size

    def view_of(self, memory: Tensor) -> Tensor:
        dtype = self.weight.dtype
        end = self.offset + self.shape.numel() * dtype.itemsize
        return memory[self.offset : end].view(dtype).view(self.shape)


@dataclass(frozen=True)
class _HostBlock:
    """A block's weights on the host, before the slots are allocated."""

    slot_name: str
    host: Tensor
    positions: list[_WeightPosition]


@dataclass(frozen=True)
class _OffloadedBlock:
    slot: _Slot
    host: Tensor

    @property
    def is_on_device(self) -> bool:
        return self.slot.content is self.host


class Offloading:
    """Streams `count` of each expert's `blocks` from the host, in every pass.

    If `experts_share`, the other blocks are on the host too, and are copied whenever the expert changes.
    """

    def __init__(self, device: torch.device, blocks: int, count: int, *, experts_share: bool) -> None:
        self._device = device
        self._api: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._stream = self._api.Stream()
        self._slot_names: dict[int, str] = {}  # by block index
        if experts_share:
            self._slot_names = {index: f"block {index}" for index in range(blocks)}
        for number, index in enumerate(offloaded_block_indexes(blocks, count)):
            self._slot_names[index] = f"stream {number % OFFLOAD_BUFFERS}"
        self._host_blocks: dict[nn.Module, _HostBlock] = {}

    def offload(self, index: int, block: nn.Module) -> None:
        """Move a block that has just been loaded to the host, if it is one of those that go there."""
        if index not in self._slot_names:
            return
        weights = [tensor for layer in block.modules() if isinstance(layer, FrozenLinear) for tensor in layer.packed]
        positions = []
        size = 0
        for weight in weights:
            positions.append(_WeightPosition(weight, size, weight.shape))
            size += math.ceil(weight.nbytes / _ALIGNMENT) * _ALIGNMENT
        host = host_memory(size, pinned=self._device.type == "cuda")
        for position in positions:
            position.view_of(host).copy_(position.weight)
            position.weight.data = position.weight.new_empty(0)
        self._host_blocks[block] = _HostBlock(self._slot_names[index], host, positions)

    def install(self, blocks: Sequence[Sequence[nn.Module]]) -> None:
        """Allocate the slots and add the hooks, once all blocks are loaded. `blocks` has one list for each expert."""
        if not self._host_blocks:
            return
        slots = self._allocate_slots()
        offloaded_blocks = {}
        for block, host_block in self._host_blocks.items():
            slot = slots[host_block.slot_name]
            offloaded_blocks[block] = _OffloadedBlock(slot, host_block.host)
            for position in host_block.positions:
                position.weight.data = position.view_of(slot.memory)
            host_views = {position.weight: position.view_of(host_block.host) for position in host_block.positions}
            for layer in block.modules():
                if isinstance(layer, FrozenLinear):
                    layer.store = functools.partial(self._store, offloaded_blocks[block], host_views)
        for expert_blocks in blocks:
            in_order = [offloaded_blocks.get(block) for block in expert_blocks]
            for index, block in enumerate(expert_blocks):
                block.register_forward_pre_hook(functools.partial(self._before_block, in_order[index:]))
                block.register_forward_hook(functools.partial(self._hook_backward, in_order[index::-1]))

    def _allocate_slots(self) -> dict[str, _Slot]:
        sizes: dict[str, int] = collections.defaultdict(int)
        for block in self._host_blocks.values():
            sizes[block.slot_name] = max(sizes[block.slot_name], len(block.host))
        return {name: _Slot(torch.empty(size, dtype=torch.uint8, device=self._device)) for name, size in sizes.items()}

    def _store(
        self, block: _OffloadedBlock, host_views: dict[Tensor, Tensor], layer: FrozenLinear, packed: Sequence[Tensor]
    ) -> None:
        """Write a layer's new weight on the host, and in its slot if that holds the layer's block."""
        self._api.synchronize(self._device)  # a copy from the host may still be running
        for tensor, values in zip(layer.packed, packed, strict=True):
            host_views[tensor].copy_(values)
            if block.is_on_device:
                tensor.copy_(values)

    def _hook_backward(self, coming: list[_OffloadedBlock | None], block: nn.Module, inputs: Any, outputs: Any) -> None:
        """Have `_before_block` called before the block's backward pass.

        Autograd runs its nodes in the reverse order of their creation, so the blocks' backward passes never overlap.
        """
        for output in tree_leaves(outputs):
            if output.requires_grad:
                output.register_hook(functools.partial(self._before_block, coming))

    def _before_block(self, coming: list[_OffloadedBlock | None], *_: Any) -> None:
        """Wait for a block's weights, and start copying the next that are missing if their slot is free.

        `coming` is the block that runs now, and then those that follow it in this pass. None is one that is resident.
        """
        current = coming[0]
        if current:
            self._copy_to_device(current)
            self._api.current_stream(self._device).wait_event(current.slot.copied)
        busy_slots = set()
        for block in filter(None, coming):
            if not block.is_on_device:
                if block.slot not in busy_slots:
                    self._copy_to_device(block)
                return
            busy_slots.add(block.slot)

    def _copy_to_device(self, block: _OffloadedBlock) -> None:
        if block.is_on_device:
            return
        # The kernels of the slot's previous block must finish first.
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            block.slot.memory[: len(block.host)].copy_(block.host, non_blocking=True)
        block.slot.content = block.host
        block.slot.copied = self._stream.record_event()


def host_memory(size: int, *, pinned: bool) -> Tensor:
    """Allocate host memory, and pin it in place. torch's own pinned memory is rounded up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if pinned:
        error_code = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        if error_code:
            cause = "There is not enough pinned RAM for offloading."
            raise JobError("out_of_memory", f"{cause} {errors.out_of_ram_message()}")
        weakref.finalize(memory, _unpin, memory.data_ptr(), pages).atexit = False
    return memory


def _unpin(address: int, pages: mmap.mmap) -> None:
    """Unpin memory once the GPU is done with it. `pages` is passed only to keep the memory mapped until then."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
