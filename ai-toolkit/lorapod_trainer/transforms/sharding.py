"""FSDP2: each process holds a slice of the blocks' frozen weights, and gathers a block for its use.

The adapter is added afterwards, so every process has all of it, as it does without sharding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from lorapod_trainer.layers.linear import FrozenLinear


class Sharding:
    def __init__(self, device: torch.device, processes: int) -> None:
        self._mesh = init_device_mesh(device.type, (processes,))

    def shard(self, block: nn.Module) -> None:
        """Shard the frozen Linear weights of a block that has just been loaded."""
        layers = [layer for layer in block.modules() if isinstance(layer, FrozenLinear)]
        weights = {layer.weight for layer in layers}
        for layer in layers:
            layer.store = functools.partial(_store_slice, block)
        fully_shard(
            block, mesh=self._mesh, reshard_after_forward=True, ignored_params=set(block.parameters()) - weights
        )

    def finish(self, transformer: nn.Module) -> None:
        """Make the transformer FSDP's root, so that each block prefetches the next. Its own few weights stay whole."""
        fully_shard(transformer, mesh=self._mesh, ignored_params=set(transformer.parameters()))


def _store_slice(block: Any, layer: FrozenLinear, packed: Sequence[Tensor]) -> None:
    """Write this process's slice of a new weight, and all of its scales. No process waits for another."""
    block.reshard()  # a pass that failed may have left the block gathered
    weight: Any = layer.weight
    own_slice = distribute_tensor(packed[0], weight.device_mesh, weight.placements, src_data_rank=None)
    weight.to_local().copy_(own_slice.to_local())
    for scales, values in zip(layer.packed[1:], packed[1:], strict=True):
        scales.copy_(values)
