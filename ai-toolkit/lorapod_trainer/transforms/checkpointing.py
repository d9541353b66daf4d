"""Gradient checkpointing: running some blocks again in the backward pass instead of keeping their activations."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lorapod_trainer.layers import selective

BlockRunner = Callable[..., Any]  # takes a block class's `forward`, a block, and then the block's arguments


def run_plainly(forward: BlockRunner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


def run_selectively(keeps_mlp: bool, forward: BlockRunner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    contexts = selective.contexts(keeps_mlp=keeps_mlp)
    return checkpoint(forward, block, *args, use_reentrant=False, context_fn=contexts, **kwargs)


class Checkpointing:
    """A wrapper around each block's forward pass that decides how the block is checkpointed.

    The first `whole` blocks are checkpointed whole, and the next `selective` ones selectively. Both numbers may change
    from step to step. The first blocks are chosen because the later ones' activations are free again by the time that
    the backward pass reaches them.
    """

    def __init__(self, blocks: Sequence[Sequence[nn.Module]], *, has_dropout: bool, keeps_mlp: bool) -> None:
        """Replace the `forward` of each block. `blocks` has one list for each expert."""
        self.whole = 0
        self.selective = 0
        self._keeps_mlp = keeps_mlp
        self.set_compiler(None)
        self._has_dropout = has_dropout
        self._is_compiler_bypassed = False
        for expert_blocks in blocks:
            for index, block in enumerate(expert_blocks):
                block.forward = functools.partial(self._run, index, type(block).forward, block)

    def set_compiler(self, compiler: Callable[[BlockRunner], BlockRunner] | None) -> None:
        """Pass each way of running a block through `compiler`. With None, the blocks run eagerly."""
        self._run_plainly: BlockRunner = run_plainly
        self._run_selectively: BlockRunner = functools.partial(run_selectively, self._keeps_mlp)
        if compiler:
            self._run_plainly = compiler(self._run_plainly)
            self._run_selectively = compiler(self._run_selectively)

    @contextlib.contextmanager
    def bypassing_compiler(self) -> Iterator[None]:
        """Run every block eagerly. All are checkpointed whole, as an eager block keeps more than the plan allows."""
        self._is_compiler_bypassed = True
        try:
            yield
        finally:
            self._is_compiler_bypassed = False

    def _run(self, index: int, *args: Any, **kwargs: Any) -> Any:
        """Run the block at `index`. The first arguments are the block class's `forward` and the block."""
        if not torch.is_grad_enabled():
            return run_plainly(*args, **kwargs)
        # A checkpoint rewinds the generators of its positional tensors' devices only, and dropout must repeat.
        if "hidden_states" in kwargs:
            args = (*args, kwargs.pop("hidden_states"))
        if index < self.whole or self._is_compiler_bypassed:
            run = run_plainly if self._is_compiler_bypassed else self._run_plainly
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=self._has_dropout, **kwargs)
        run = self._run_selectively if index < self.whole + self.selective else self._run_plainly
        return run(*args, **kwargs)
