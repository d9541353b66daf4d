"""Copying many small matrices with a few kernels, in the forward pass and in the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def cast_and_stack(stacks: Sequence[Sequence[Tensor]], dtype: torch.dtype, scale: float = 1) -> tuple[Tensor, ...]:
    """Return `(torch.cat(stack) * scale).to(dtype)` for each stack of matrices."""
    heights = [[len(matrix) for matrix in stack] for stack in stacks]
    return _CastAndStack.apply(heights, dtype, scale, *(matrix for stack in stacks for matrix in stack))


def unstack(stacked: Tensor) -> tuple[Tensor, ...]:
    """Return `stacked.unbind()`, with each part in memory of its own."""
    return _Unstack.apply(stacked)


class _Unstack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stacked: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch._foreach_mul(stacked.unbind(), 1))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return torch.stack(gradients)


class _CastAndStack(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, heights: list[list[int]], dtype: torch.dtype, scale: float, *matrices: Tensor
    ) -> tuple[Tensor, ...]:
        context.heights = heights
        context.scale = scale
        context.dtype = matrices[0].dtype
        context.set_materialize_grads(False)  # a layer that feeds nothing keeps no gradient
        stacks: list[Tensor] = []
        destinations: list[Tensor] = []
        for stack_heights in heights:
            first = matrices[len(destinations)]
            stack = first.new_empty(sum(stack_heights), first.shape[1], dtype=dtype)
            stacks.append(stack)
            destinations += _split(stack, stack_heights)
        sources = matrices if scale == 1 else torch._foreach_mul(matrices, scale)
        torch._foreach_copy_(destinations, sources)
        return tuple(stacks)

    @staticmethod
    def backward(context: Any, *stacks: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = []
        sources: list[Tensor] = []
        for stack, stack_heights in zip(stacks, context.heights, strict=True):
            if stack is None:
                gradients += [None] * len(stack_heights)
                continue
            for source in _split(stack.contiguous(), stack_heights):
                sources.append(source)
                gradients.append(torch.empty_like(source, dtype=context.dtype))
        targets = [gradient for gradient in gradients if gradient is not None]
        torch._foreach_copy_(targets, sources)
        if context.scale != 1:
            torch._foreach_mul_(targets, context.scale)
        return None, None, None, *gradients


def _split(stack: Tensor, heights: list[int]) -> Sequence[Tensor]:
    return stack.split(heights) if len(heights) > 1 else (stack,)
