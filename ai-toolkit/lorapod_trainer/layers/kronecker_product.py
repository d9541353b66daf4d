"""Applying the Kronecker product of two matrices as two small products, without ever building it.

The result of the first product is about as large as the layer's input. Autograd would keep it, and so would the
compiler. Here the backward pass computes it again, and both passes are opaque to the compiler.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def kronecker_product(groups: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ groups @ right^T` for each row. With its groups flattened, that is `row @ kron(left, right)^T`.

    groups: (rows, in_groups, in_width). left: (out_groups, in_groups). right: (out_width, in_width).
    """
    if not torch.compiler.is_compiling():
        return _EagerProduct.apply(groups, left, right)
    # Only the number of rows varies. The compiler would take every size for a variable.
    torch._dynamo.mark_static(left)
    torch._dynamo.mark_static(right)
    return _opaque_forward(groups, left, right)


def _forward(groups: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _mix(left, F.linear(groups, right))


def _backward(
    gradient: Tensor, groups: Tensor, left: Tensor, right: Tensor, needs_groups: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `groups` (empty unless it is needed), `left` and `right`."""
    left_gradient = torch.bmm(gradient, F.linear(groups, right).mT).sum(0)
    unmixed = _mix(left.t(), gradient)  # (rows, in_groups, out_width)
    right_gradient = unmixed.flatten(0, 1).t() @ groups.flatten(0, 1)
    groups_gradient = unmixed @ right if needs_groups else groups.new_empty(0)
    return groups_gradient, left_gradient, right_gradient


def _mix(matrix: Tensor, groups: Tensor) -> Tensor:
    """Multiply each row's groups by the matrix. `matmul` would transpose them, which copies them twice."""
    return torch.bmm(matrix.expand(len(groups), -1, -1), groups)


_opaque_forward = torch.library.custom_op("lorapod::kronecker_product", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("lorapod::kronecker_product_backward", _backward, mutates_args=())


@_opaque_forward.register_fake
def _forward_shape(groups: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return groups.new_empty(groups.shape[0], left.shape[0], right.shape[0])


@_opaque_backward.register_fake
def _backward_shapes(
    gradient: Tensor, groups: Tensor, left: Tensor, right: Tensor, needs_groups: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        groups.new_empty(groups.shape if needs_groups else 0),
        left.new_empty(left.shape),
        right.new_empty(right.shape),
    )


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Keep what the backward pass needs. torch passes these arguments by name."""
    ctx.needs_groups = inputs[0].requires_grad
    ctx.save_for_backward(*inputs)


def _input_gradients(backward: Any, context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    groups, left, right = backward(gradient, *context.saved_tensors, context.needs_groups)
    return groups if context.needs_groups else None, left, right


_opaque_forward.register_autograd(
    functools.partial(_input_gradients, _opaque_backward), setup_context=_save_for_backward
)


class _EagerProduct(torch.autograd.Function):
    """The same operation without the cost of dispatching a custom operator."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        output = _forward(*inputs)
        _save_for_backward(context, inputs, output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _input_gradients(_backward, context, gradient)
