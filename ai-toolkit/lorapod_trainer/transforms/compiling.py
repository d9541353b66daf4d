"""Compiling the repeated block: one graph for each kind of block, whatever the bucket's size."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config

from lorapod.core.files import atomic_write
from lorapod_trainer.transforms import quantising, schemes
from lorapod_trainer.transforms.checkpointing import BlockRunner, Checkpointing

log = logging.getLogger(__name__)
BACKEND: Any = "inductor"
_TEXT = "encoder_hidden_states"


def compile_blocks(checkpointing: Checkpointing, on_failure: Callable[[Exception], None]) -> None:
    """Make the blocks compile at their next pass. A block that fails to compile runs eagerly in that same pass.

    Whole-block checkpointing stays outside the graph, so one graph serves a block with it and without it.
    """
    from torch._inductor import lowering  # all of Inductor, which a job that is not compiled need not import

    # On a GPU this fusion holds only between certain sizes, so buckets would each need a graph.
    inductor_config.triton.mix_order_reduction = False
    # Inductor's own rule for this operator's inputs guards on `tokens % 8`. Keeping eager strides needs no guard.
    flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
    lowering.add_layout_constraint(flash_backward, lowering.constrain_to_fx_strides)
    inductor_config.unsafe_marked_cacheable_functions = _cacheable_functions()
    shape_config.use_duck_shape = False  # or two sizes that happen to be equal would be taken for one
    torch._dynamo.config.specialize_float = True
    torch._dynamo.config.recompile_limit = 64
    torch.compiler.allow_in_graph(quantising.eight_bit_product)
    checkpointing.set_compiler(lambda run: _compiled(run, on_failure))


def _cacheable_functions() -> dict[str, str]:
    """Name the functions in the graphs that would keep torch from caching their forward and backward traces.

    Each value becomes part of the cache's key. Apart from that, what the functions do follows from their arguments,
    which are in the key too.
    """
    sources = "".join(inspect.getsource(module) for module in (quantising, schemes))
    return {
        "torch.nn.attention._backend_from_string": torch.__version__,
        "torch.nn.attention._sdpa_kernel": torch.__version__,
        f"{quantising.__name__}.eight_bit_product": hashlib.sha256(sources.encode()).hexdigest(),
    }


def _compiled(run: BlockRunner, on_failure: Callable[[Exception], None]) -> BlockRunner:
    def with_own_outputs(*args: Any, **kwargs: Any) -> Any:
        """Copy the outputs. A slice would be cut outside the graph, at five more kernels in the backward pass."""
        outputs = run(*args, **kwargs)
        if isinstance(outputs, Tensor):
            return outputs
        return tuple(output.clone(memory_format=torch.contiguous_format) for output in outputs)

    compiled = torch.compile(with_own_outputs, backend=BACKEND, dynamic=True, fullgraph=True)

    def call(forward: BlockRunner, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        text = {_TEXT: _normalise_input(kwargs[_TEXT])} if kwargs.get(_TEXT) is not None else {}
        try:
            return compiled(forward, block, _normalise_input(hidden), *args, **kwargs | text)
        except TorchDynamoException as error:
            on_failure(error)
        return run(forward, block, hidden, *args, **kwargs)

    return call


def _normalise_input(stream: Tensor) -> Tensor:
    """Give the tensor plain strides and make it require a gradient, so that all blocks share one compiled graph.

    The result must not count as a view, because the compiler would also guard on the tensor behind it.
    """
    flat = stream.contiguous().view(-1)
    stream = torch.ops.aten._unsafe_view(flat, stream.shape)
    return stream if stream.requires_grad else stream.detach().requires_grad_()


def load_cache(path: Path) -> None:
    try:
        is_loaded = torch.compiler.load_cache_artifacts(path.read_bytes()) is not None
    except Exception:  # the file is missing, or another version of torch wrote it
        is_loaded = False
    if is_loaded:
        log.info("Compiling from the cache %s", path)
    else:
        log.info("Compiling without the cache %s, which is missing or cannot be read", path)


def log_cache_use() -> None:
    counts = counters["inductor"]
    log.info("Compiled graphs: %d new, %d from a cache", counts["fxgraph_cache_miss"], counts["fxgraph_cache_hit"])


def save_cache(path: Path) -> None:
    """Write the compile cache, if the file is missing or anything new was compiled."""
    new_graphs = counters["inductor"].pop("fxgraph_cache_miss", 0)
    if not new_graphs and path.exists():
        return
    artifacts = torch.compiler.save_cache_artifacts()
    if not artifacts:
        return
    content, _ = artifacts
    try:
        atomic_write(path, content)
    except OSError as error:
        log.warning("The compile cache %s cannot be written (%s)", path, error.strerror)
