"""Selective checkpointing: a block runs again in the backward pass, except for the results that are kept.

Attention's output is always kept, as it is quadratic in time but only linear in memory. The plan says whether the
MLP's output is kept too. Its last product is a third of a block's products, and the output is as small as the input.

Compiled code uses torch's own policy. In eager code that policy would send every operation through Python, so there
the two places call `with_kept_attention` and `with_kept_mlp` themselves.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.attention.varlen  # registers its operator
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

_Result = TypeVar("_Result")
_ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.torch_attn._varlen_attn.default,
]


@dataclass(frozen=True)
class _BlockRun:
    """The first or the second run of an eager selective block."""

    call: Callable[..., Any]  # takes a function and its arguments, and records or replays the result
    keeps_mlp: bool


_current_run: ContextVar[_BlockRun | None] = ContextVar("block run", default=None)


def contexts(*, keeps_mlp: bool) -> Callable[[], tuple[Any, Any]]:
    """Return the `context_fn` for torch's `checkpoint`."""
    if torch.compiler.is_compiling():
        return _COMPILED_WITH_MLP if keeps_mlp else _COMPILED
    return functools.partial(_eager_contexts, keeps_mlp)


def with_kept_attention(attend: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `attend`. In a selective block, the results of its attention kernel are kept."""
    if torch.compiler.is_compiling():
        return attend(*args)
    run = _current_run.get()
    with _KeepAttention(run) if run else contextlib.nullcontext():
        return attend(*args)


def with_kept_mlp(ends_mlp: bool, product: Callable[..., _Result], *args: Any) -> _Result:
    """Call `product`. Its result is kept if it is an MLP's last, so it must not be changed in place."""
    run = _current_run.get()
    if run and run.keeps_mlp and ends_mlp:
        return run.call(product, *args)
    return product(*args)


def _eager_contexts(keeps_mlp: bool) -> tuple[Any, Any]:
    """Return the contexts of a block's two runs. The first records the kept results, and the second replays them."""
    results: collections.deque[Any] = collections.deque()

    def record(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = compute(*args, **kwargs)
        results.append(tree_map_only(Tensor, Tensor.detach, result))
        return result

    def replay(*_: Any, **__: Any) -> Any:
        return results.popleft()

    return _running(_BlockRun(record, keeps_mlp)), _running(_BlockRun(replay, keeps_mlp))


@contextlib.contextmanager
def _running(run: _BlockRun) -> Iterator[None]:
    token = _current_run.set(run)
    try:
        yield
    finally:
        _current_run.reset(token)


class _KeepAttention(TorchDispatchMode):
    """A mode that records or replays attention kernels.

    It works below autograd, which therefore still saves the query, key and value of the second run.
    """

    def __init__(self, run: _BlockRun) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ATTENTION_OPERATORS:
            return self._run.call(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _keep_attention(_context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operator in _ATTENTION_OPERATORS else CheckpointPolicy.PREFER_RECOMPUTE


def _keep_attention_and_mlp(context: Any, operator: Any, *args: Any, **_: Any) -> CheckpointPolicy:
    if operator is torch.ops.lorapod.lora_product.default and args[-1]:  # the operator's `ends_mlp`
        return CheckpointPolicy.MUST_SAVE
    return _keep_attention(context, operator)


def _compiled_contexts(policy: Callable[..., CheckpointPolicy]) -> Any:
    context_fn: Any = functools.partial(create_selective_checkpoint_contexts, policy)
    # torch caches no trace without this hash.
    context_fn.cache_hash = " ".join([policy.__name__, *map(str, _ATTENTION_OPERATORS)])
    return context_fn


_COMPILED = _compiled_contexts(_keep_attention)
_COMPILED_WITH_MLP = _compiled_contexts(_keep_attention_and_mlp)
