"""FSDP2: each process holds a slice of the blocks' frozen weights, and gathers a block for its use.

The adapter is added afterwards, so every process has all of it, as it does without sharding.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lorapod_trainer.layers.linear import FrozenLinear


class Sharding:
    def __init__(self, device: torch.device, processes: int) -> None:
        self._mesh = init_device_mesh(device.type, (processes,))

    def shard(self, block: nn.Module) -> None:
        """Shard the frozen Linear weights of a block that has just been loaded."""
        weights = {layer.weight for layer in block.modules() if isinstance(layer, FrozenLinear)}
        fully_shard(
            block, mesh=self._mesh, reshard_after_forward=True, ignored_params=set(block.parameters()) - weights
        )

    def finish(self, transformer: nn.Module) -> None:
        """Make the transformer FSDP's root, so that each block prefetches the next. Its own few weights stay whole."""
        fully_shard(transformer, mesh=self._mesh, ignored_params=set(transformer.parameters()))
