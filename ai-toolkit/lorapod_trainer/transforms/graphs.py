"""Replaying a whole forward and backward pass as one CUDA graph, where launching its kernels takes longer than
running them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lorapod.planning.plan import MOST_GRAPHS
from lorapod_trainer.batches import Batch

Gradients = dict[nn.Parameter, Tensor]
Pass = Callable[[Batch], tuple[Tensor, Gradients]]
Work = Callable[[], None]


class CaptureError(Exception):
    """The pass cannot be replayed. It can still be run."""


class CudaRecorder:
    """All graphs share one pool of memory, as no two run at once and none leaves a result in it."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        self._stream.wait_stream(home := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()  # libraries set themselves up for each stream, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            # Meanwhile other threads pin the next batches.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                work()
        finally:
            torch.cuda.set_stream(home)  # a failed capture does not
            home.wait_stream(self._stream)
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    replay: Work
    inputs: list[Tensor]
    loss: Tensor
    gradients: Gradients


class Graphs:
    def __init__(self, run: Pass, record: Callable[[Work], Work]) -> None:
        self._run, self._record = run, record
        self._graphs: dict[Any, _Graph] = {}
        self._outputs: Gradients = {}  # shared by all graphs

    def __call__(self, batch: Batch) -> tuple[Tensor, Gradients]:
        """`batch` is on the device."""
        key = (batch.expert, batch.strength, *(tensor.shape for tensor in batch.tensors()))
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS:
                return self._run(batch)
            self._graphs[key] = self._captured(batch)
        graph = self._graphs[key]
        torch._foreach_copy_(graph.inputs, batch.tensors())
        graph.replay()
        copies = torch._foreach_mul(list(graph.gradients.values()), 1)
        return graph.loss.clone(), dict(zip(graph.gradients, copies, strict=True))

    def _captured(self, batch: Batch) -> _Graph:
        batch = batch.map(Tensor.clone)
        expected_loss, gradients = self._run(batch)
        expected = torch.stack([expected_loss, torch.nn.utils.get_total_norm(gradients.values())])
        loss = torch.empty_like(expected_loss)
        gradients = {weight: self._outputs.setdefault(weight, gradient) for weight, gradient in gradients.items()}

        def work() -> None:
            new_loss, new = self._run(batch)
            torch._foreach_copy_([loss, *gradients.values()], [new_loss, *(new[weight] for weight in gradients)])

        try:
            replay = self._record(work)
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
        torch._foreach_zero_([loss, *gradients.values()])
        replay()
        replayed = torch.stack([loss, torch.nn.utils.get_total_norm(gradients.values())])
        if not torch.allclose(replayed, expected, rtol=0.02, equal_nan=True):
            raise CaptureError("its replay gave another loss or gradient")
        return _Graph(replay, batch.tensors(), loss, gradients)
