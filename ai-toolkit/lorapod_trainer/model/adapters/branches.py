"""A file's LoRA or LoKr as frozen branches beside the layers' own weights, which they never change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapod_trainer.layers.kronecker_product import kronecker_product
from lorapod_trainer.layers.linear import Branch, FrozenLinear
from lorapod_trainer.model.adapters.lora_reader import Matrices, whole


class _KroneckerBranch(Branch):
    """A frozen LoKr. `up` is its w1, and `down` is its w2."""

    def add_to(self, output: Tensor, rows: Tensor) -> None:
        groups = rows.unflatten(1, (self.up.shape[1], -1))
        output.add_(kronecker_product(groups, self.up, self.down).view_as(output))


def branch_for(layer: FrozenLinear, matrices: Matrices, dtype: torch.dtype, strength: float = 1) -> Branch:
    """Make a branch on the layer's device. `dtype` is that of the transformer's activations."""
    device = layer.weight.device
    if not layer.is_quantised:
        dtype = layer.weight.dtype  # Wan keeps some layers in fp32
    if "down" in matrices:
        branch_class, down, up = Branch, matrices["down"], matrices["up"]
    else:
        branch_class, down, up = _KroneckerBranch, whole(matrices, "lokr_w2"), matrices["lokr_w1"]
    return branch_class(down.to(device, dtype), (up.to(device) * strength).to(dtype))


@contextlib.contextmanager
def with_branches(
    transformer: nn.Module, layers: Mapping[str, Matrices], dtype: torch.dtype, strength: float
) -> Iterator[None]:
    """Apply a file's layers while the block runs. Several files stack. However the block ends, nothing is left."""
    changed = []
    try:
        for name, matrices in layers.items():
            layer: Any = transformer.get_submodule(name)
            layer.branches.append(branch_for(layer, matrices, dtype, strength))
            changed.append(layer)
        yield
    finally:
        for layer in changed:
            del layer.branches[-1]
