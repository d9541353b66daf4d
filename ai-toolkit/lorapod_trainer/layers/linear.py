"""A Linear layer that is not trained, and the frozen low-rank branches that may be added to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Branch(nn.Module):
    """A frozen LoRA at scale 1. It is always on, unless it is `only_in_previews`."""

    down: Tensor
    up: Tensor

    def __init__(self, down: Tensor, up: Tensor, *, only_in_previews: bool = False) -> None:
        super().__init__()
        self.register_buffer("down", down)
        self.register_buffer("up", up)
        self.only_in_previews = only_in_previews

    def add_to(self, output: Tensor, rows: Tensor) -> None:
        output.addmm_(F.linear(rows, self.down), self.up.t())

    def merge_for_training(self, layer: nn.Linear) -> "Branch":
        """Add this LoRA to the layer's weight. Return the branch that subtracts it again in previews."""
        layer.weight.copy_(_merged(layer.weight, self.down, self.up))
        return Branch(self.down, -self.up, only_in_previews=True)


class FrozenLinear(nn.Linear):
    """A Linear layer that takes over another's weight, and adds its frozen branches to the output."""

    is_quantised = False
    ends_mlp = False

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)  # nn.Linear's constructor would allocate another weight
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = layer.weight
        self.bias = layer.bias
        self.branches = nn.ModuleList()
        # It writes new values of `packed`. Offloading and sharding, which keep those elsewhere, replace it.
        self.store: Callable[[FrozenLinear, Sequence[Tensor]], None] = _store_in_place

    @property
    def packed(self) -> tuple[Tensor, ...]:
        """Return the tensors that hold the weight."""
        return (self.weight,)

    @property
    def active_branches(self) -> list[Branch]:
        branches: Any = self.branches
        return [branch for branch in branches if not (self.training and branch.only_in_previews)]

    def pack(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Return what `packed` would be for another weight."""
        return (weight,)

    def overwrite(self, weight: Tensor) -> None:
        """Hold another weight in the same memory, as if it had been loaded instead."""
        branches: Any = self.branches
        for branch in branches:
            if branch.only_in_previews:  # it subtracts a LoRA that is merged into the weight
                weight = _merged(weight, branch.down, -branch.up)
        self.store(self, self.pack(weight))

    def own_product(self, rows: Tensor) -> Tensor:
        """Apply the weight and the bias, without the branches."""
        return F.linear(rows, self.weight, self.bias)

    def add_branches(self, output: Tensor, rows: Tensor) -> Tensor:
        """Add the branches to `output` in place. A sum would write and read the whole output twice more."""
        for branch in self.active_branches:
            branch.add_to(output, rows)
        return output

    def product(self, rows: Tensor) -> Tensor:
        """Apply the layer and its branches to (rows, in_features). The result has memory of its own."""
        return self.add_branches(self.own_product(rows), rows)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)


class JoinedLinears:
    """The stacked weights and biases of layers of one shape. Each layer's parameters become slices of these."""

    def __init__(self, layers: Sequence[FrozenLinear]) -> None:
        self.weight = _join([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else _join([layer.bias for layer in layers])


def _merged(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return torch.addmm(weight.float(), up.float(), down.float()).to(weight.dtype)


def _store_in_place(layer: FrozenLinear, packed: Sequence[Tensor]) -> None:
    for tensor, values in zip(layer.packed, packed, strict=True):
        tensor.copy_(values)


def _join(parameters: Sequence[Tensor]) -> nn.Parameter:
    joined = torch.cat(list(parameters))
    for parameter, part in zip(parameters, joined.chunk(len(parameters)), strict=True):
        parameter.data = part
    return nn.Parameter(joined, requires_grad=False)
