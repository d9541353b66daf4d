"""The shapes of a LoKr's matrices. The trainer creates them, and the planner counts them.

A LoKr changes a layer's weight by the Kronecker product of two matrices, w1 and w2. It cuts the layer's input and
its output into groups. w2 is applied to each group of the input, and w1 then mixes the groups.
"""

import math
from dataclasses import dataclass

from lorapod.config.schema import SQUARE_FACTOR, NetworkConfig


@dataclass(frozen=True, kw_only=True)
class LokrShape:
    out_groups: int
    in_groups: int
    out_width: int  # of one group
    in_width: int
    rank: int | None  # of w2, which is then the product of w2_a and w2_b. None if w2 is a whole matrix

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shape of each trained matrix, by its name in a file. The last one starts at zero."""
        w1 = (self.out_groups, self.in_groups)
        if self.rank is None:
            return {"lokr_w1": w1, "lokr_w2": (self.out_width, self.in_width)}
        return {"lokr_w1": w1, "lokr_w2_a": (self.out_width, self.rank), "lokr_w2_b": (self.rank, self.in_width)}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.matrices.values()))


def lokr_shape(network: NetworkConfig, out_features: int, in_features: int) -> LokrShape:
    """Return the shapes for one layer. They follow LyCORIS's rules, because peft's loader derives them again."""
    out_groups = group_count(out_features, network.lokr_factor)
    in_groups = group_count(in_features, network.lokr_factor)
    out_width = out_features // out_groups
    in_width = in_features // in_groups
    is_whole = network.lokr_full_rank or 2 * network.lora_rank >= max(out_width, in_width)
    return LokrShape(
        out_groups=out_groups,
        in_groups=in_groups,
        out_width=out_width,
        in_width=in_width,
        rank=None if is_whole else network.lora_rank,
    )


def group_count(features: int, factor: int) -> int:
    """Return the factor if it divides `features`, and else the largest divisor up to it and to the square root."""
    most = math.isqrt(features)
    if factor != SQUARE_FACTOR:
        if features % factor == 0:
            return factor
        most = min(most, factor)
    return next(count for count in range(most, 0, -1) if features % count == 0)
