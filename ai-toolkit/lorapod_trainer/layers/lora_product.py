"""A frozen Linear layer and its LoRA as one operation, with the fewest matrix products and no copies.

Several layers that read the same input can be given at once, with their weights stacked. Each low-rank product is
added into the frozen product's memory. The compiler would first copy that memory, so the two halves of the
operation are opaque to it.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapod_trainer.layers import selective


def lora_product(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    layers: int,
    mask: Tensor | None,
    ends_mlp: bool = False,
) -> Tensor:
    """Return each layer's `rows weight^T + bias + rows down^T up^T`, side by side.

    rows: (rows, in). weight: (layers * out, in). down: (layers * rank, in). up: (layers * out, rank).
    `ends_mlp` marks the product whose result selective checkpointing may keep.
    Dropout's `mask` multiplies `rows down^T`, and has its shape.
    """
    product = _opaque_forward if torch.compiler.is_compiling() else _EagerProduct.apply
    return product(rows, weight, bias, down, up, layers, mask, ends_mlp)[0]


def _forward(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    layers: int,
    mask: Tensor | None,
    ends_mlp: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the low-rank activations that the backward pass needs."""
    output = F.linear(rows, weight, bias)
    low_rank = F.linear(rows, down)
    if mask is not None:
        low_rank.mul_(mask)
    if layers == 1:
        output.addmm_(low_rank, up.t())
    else:
        _by_layer(output, layers).baddbmm_(_by_layer(low_rank, layers), up.unflatten(0, (layers, -1)).mT)
    return output, low_rank


def _backward(
    gradient: Tensor,
    rows: Tensor,
    low_rank: Tensor,
    weight: Tensor,
    down: Tensor,
    up: Tensor,
    mask: Tensor | None,
    layers: int,
    needs_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `rows` (empty unless it is needed), `down` and `up`."""
    if layers == 1:
        low_rank_gradient = gradient @ up
        up_gradient = gradient.t() @ low_rank
    else:
        by_layer = _by_layer(gradient, layers)
        low_rank_gradient = torch.empty_like(low_rank)
        _by_layer(low_rank_gradient, layers).baddbmm_(by_layer, up.unflatten(0, (layers, -1)), beta=0)
        up_gradient = torch.bmm(by_layer.mT, _by_layer(low_rank, layers)).flatten(0, 1)
    if mask is not None:
        low_rank_gradient.mul_(mask)
    down_gradient = low_rank_gradient.t() @ rows
    rows_gradient = (gradient @ weight).addmm_(low_rank_gradient, down) if needs_rows else rows.new_empty(0)
    return rows_gradient, down_gradient, up_gradient


def _by_layer(matrix: Tensor, layers: int) -> Tensor:
    """View (rows, layers * width) as (layers, rows, width)."""
    return matrix.unflatten(1, (layers, -1)).transpose(0, 1)


_opaque_forward = torch.library.custom_op("lorapod::lora_product", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("lorapod::lora_product_backward", _backward, mutates_args=())


@_opaque_forward.register_fake
def _forward_shapes(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    layers: int,
    mask: Tensor | None,
    ends_mlp: bool,
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape[0], weight.shape[0]), rows.new_empty(rows.shape[0], down.shape[0])


@_opaque_backward.register_fake
def _backward_shapes(
    gradient: Tensor,
    rows: Tensor,
    low_rank: Tensor,
    weight: Tensor,
    down: Tensor,
    up: Tensor,
    mask: Tensor | None,
    layers: int,
    needs_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return rows.new_empty(rows.shape if needs_rows else 0), down.new_empty(down.shape), up.new_empty(up.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Keep what the backward pass needs. torch passes these arguments by name."""
    rows, weight, _bias, down, up, ctx.layers, mask, _ends_mlp = inputs
    ctx.needs_rows = rows.requires_grad
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(rows, output[1], weight, down, up, mask)


def _input_gradients(backward: Any, context: Any, gradient: Tensor | None, _unused: None) -> tuple[Tensor | None, ...]:
    """Call `backward`, and return one gradient or None for each argument of `_forward`."""
    if gradient is None:
        return (None,) * 8
    rows, down, up = backward(gradient, *context.saved_tensors, context.layers, context.needs_rows)
    return rows if context.needs_rows else None, None, None, down, up, None, None, None


_opaque_forward.register_autograd(
    functools.partial(_input_gradients, _opaque_backward), setup_context=_save_for_backward
)


class _EagerProduct(torch.autograd.Function):
    """The same operation without the cost of dispatching a custom operator."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = selective.with_kept_mlp(inputs[-1], _forward, *inputs)
        _save_for_backward(context, inputs, output)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _input_gradients(_backward, context, *gradients)
