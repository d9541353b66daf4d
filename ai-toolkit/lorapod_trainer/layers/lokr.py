"""A Linear layer with a trainable LoKr, as it runs inside a block.

The layer does not compute with its own fp32 parameters. At the start of each pass, `model.adapters.lokr.Lokr` gives it
copies in the activations' dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorapod.config.lokr import LokrShape
from lorapod_trainer.layers.kronecker_product import kronecker_product
from lorapod_trainer.layers.linear import FrozenLinear


class LokrLinear(nn.Module):
    def __init__(self, base_layer: FrozenLinear, shape: LokrShape) -> None:
        """Wrap a frozen layer. All matrices start at zero."""
        super().__init__()
        self.base_layer = base_layer
        self.in_features = base_layer.in_features
        self.out_features = base_layer.out_features
        self.in_groups = shape.in_groups
        self.shape = shape
        device = base_layer.weight.device
        self.matrices = {name: nn.Parameter(torch.zeros(size, device=device)) for name, size in shape.matrices.items()}
        self.current: dict[str, Tensor] = {}  # the copies for this pass, with the LoKr's scale folded in

    def forward(self, x: Tensor) -> Tensor:
        current = self.current
        rows = x.reshape(-1, self.in_features)
        groups = rows.unflatten(1, (self.in_groups, -1))
        if "lokr_w2" in current:
            change = kronecker_product(groups, current["lokr_w1"], current["lokr_w2"])
        else:
            low_rank = kronecker_product(groups, current["lokr_w1"], current["lokr_w2_b"])  # (rows, out_groups, rank)
            change = F.linear(low_rank, current["lokr_w2_a"])
        output = self.base_layer.product(rows).add_(change.view(-1, self.out_features))
        return output.view(*x.shape[:-1], self.out_features)
