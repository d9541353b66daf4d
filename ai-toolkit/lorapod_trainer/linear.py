"""A Linear layer that is not trained, and the low-rank branches that may be added to it."""

import torch.nn.functional as F
from torch import Tensor, nn


def add_low_rank(output: Tensor, rows: Tensor, down: Tensor, up: Tensor, scale: float = 1) -> Tensor:
    """output += scale * rows down^T up^T. In place: a sum would write and read the whole output twice more."""
    return output.addmm_(F.linear(rows, down), up.t(), alpha=scale)


class Branch(nn.Module):
    """A frozen LoRA at scale 1. It stays unmerged: it can be switched off exactly, and is not rounded away."""

    down: Tensor
    up: Tensor

    def __init__(self, down: Tensor, up: Tensor, *, in_previews: bool) -> None:
        super().__init__()
        self.register_buffer("down", down)
        self.register_buffer("up", up)
        self.in_previews = in_previews


class FrozenLinear(nn.Linear):
    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would make another weight
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        self.branches = nn.ModuleList()

    @property
    def packed(self) -> tuple[Tensor, ...]:
        """The tensors that hold the weight."""
        return (self.weight,)

    def own_product(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.weight, self.bias)

    def product(self, rows: Tensor) -> Tensor:
        """(rows, in_features) -> (rows, out_features), in memory of its own."""
        output = self.own_product(rows)
        for branch in self.branches:
            assert isinstance(branch, Branch)
            if self.training or branch.in_previews:
                add_low_rank(output, rows, branch.down, branch.up)
        return output

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)
