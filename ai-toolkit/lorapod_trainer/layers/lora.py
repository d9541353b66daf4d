"""A Linear layer with a trainable LoRA, as it runs inside a block.

The layer does not compute with its own fp32 parameters. At the start of each pass, `model.adapters.lora.Lora` gives it
copies in the activations' dtype. Layers that read the same input get one stacked copy, and share their matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from lorapod_trainer.layers.linear import JoinedLinears
from lorapod_trainer.layers.lora_product import lora_product

PEFT_NAME = "default"  # the name under which peft keeps a layer's adapter


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a transformer's LoRA goes, and which of its layers read the same input."""

    blocks: tuple[
        str, ...
    ]  # the module lists whose Linears get a LoRA, by full name and in the order in which they run
    # Layers of one block that its attention processor runs together, through `project`.
    shared_inputs: tuple[tuple[str, ...], ...] = ()
    # Layers of every block that read the SiLU of `time_embedder`'s output.
    modulations: tuple[str, ...] = ()
    time_embedder: str | None = None
    modulations_use_silu: bool = True  # False if they read that output as it is

    def block_of(self, module: str) -> str | None:
        """Return the name of the block that a module is in, or that it is. Return None outside the blocks."""
        for blocks in self.blocks:
            if module.startswith(f"{blocks}."):
                index = module.removeprefix(f"{blocks}.").partition(".")[0]
                return f"{blocks}.{index}"
        return None


class _PassWeights:
    """The tensors that a layer computes with in the current pass.

    This is not a module, because setting a module's attributes is slow.
    """

    # The first of several layers that share an input has the stacks of all of their matrices.
    down: Tensor | None = None
    up: Tensor | None = None  # with the LoRA's scale folded in
    offset: Tensor | None = None  # for a modulation, the LoRA's whole output: (batch, out_features)


class LoraLinear(lora.Linear):
    """A peft LoRA layer that computes in the activations' dtype. peft would cast the large activations to fp32.

    Autocast would avoid that cast too, but it would also lower the precision of the layers that Wan keeps in fp32.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.current: Any = _PassWeights()
        self.has_dropout = isinstance(self.lora_dropout[PEFT_NAME], nn.Dropout)
        self.rank: int = self.r[PEFT_NAME]
        self.joined: JoinedLinears | None = None  # in the first of several layers that share an input

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base = self.base_layer
        current = self.current
        if current.offset is not None:
            return base(x) + current.offset
        rows = x.reshape(-1, self.in_features)
        mask = _dropout_mask([self], rows)
        if base.is_quantised or base.active_branches:
            low_rank = F.linear(rows, current.down)
            if mask is not None:
                low_rank = low_rank * mask
            output = base.product(rows).addmm_(low_rank, current.up.t())
        else:
            output = lora_product(rows, base.weight, base.bias, current.down, current.up, 1, mask, base.ends_mlp)
        return output.view(*x.shape[:-1], self.out_features)

    @property
    def down(self) -> nn.Parameter:
        return self.lora_A[PEFT_NAME].weight

    @property
    def up(self) -> nn.Parameter:
        return self.lora_B[PEFT_NAME].weight


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """Apply one group of `Layout.shared_inputs` to its input. The layers may or may not have a LoRA."""
    first = layers[0]
    if not isinstance(first, LoraLinear) or first.joined is None:
        return [layer(x) for layer in layers]
    rows = x.reshape(-1, first.in_features)
    joined = first.joined
    current = first.current
    mask = _dropout_mask(layers, rows)
    outputs = lora_product(rows, joined.weight, joined.bias, current.down, current.up, len(layers), mask)
    return [
        layer.base_layer.add_branches(output, rows).unflatten(0, x.shape[:-1])
        for layer, output in zip(layers, outputs.split(first.out_features, dim=1), strict=True)
    ]


def _dropout_mask(layers: Sequence[LoraLinear], rows: Tensor) -> Tensor | None:
    """Draw the factors for the layers' low-rank activations: (rows, layers * rank). Return None without dropout.

    Each layer draws its own, so that a job drops the same values whether or not its plan joins the layers.
    """
    first = layers[0]
    if not first.has_dropout:
        return None
    ones = rows.new_ones(rows.shape[0], first.rank)
    masks = [layer.lora_dropout[PEFT_NAME](ones) for layer in layers]
    return torch.cat(masks, dim=1) if len(masks) > 1 else masks[0]
