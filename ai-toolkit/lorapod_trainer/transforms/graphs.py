"""Replaying a whole forward and backward pass as one CUDA graph, so that the host launches almost nothing.

All graphs share one pool of memory, which is as large as the largest pass needs. They are captured together, before
the first step: an eager pass beside the pool would need that much memory a second time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapod_trainer.batch import Batch

Gradients = dict[nn.Parameter, Tensor]
Pass = Callable[[Batch], tuple[Tensor, Gradients]]
Work = Callable[[], None]
_REPLAY_TOLERANCE = 0.02  # some kernels add in any order


class CaptureError(Exception):
    """The pass cannot be captured as a CUDA graph, and must run without one."""


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the one stream that this process captures on.

    cuBLAS keeps up to 100 MB for each stream that it has seen. With a new stream for each plan, a job that has run out
    of memory would have less room with each leaner plan.
    """
    return torch.cuda.Stream(device_index)


class CudaRecorder:
    """A recorder of graphs that share one pool. That is safe, as no two run at once or leave a result in it."""

    def __init__(self) -> None:
        self._stream = _capture_stream(torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Run the block on the stream that graphs are captured on.

        Libraries set themselves up once for each stream, which is not allowed during a capture. So eager passes must
        run on this stream first.
        """
        previous_stream = torch.cuda.current_stream()
        self._stream.wait_stream(previous_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.set_stream(previous_stream)  # a failed capture does not restore it
            previous_stream.wait_stream(self._stream)

    def record(self, work: Work) -> Work:
        """Capture `work`, and return the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # Other threads pin the next batches meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    replay: Work
    inputs: list[Tensor]
    loss: Tensor
    gradients: Gradients


@dataclass(frozen=True)
class _EagerResult:
    summary: Tensor  # the loss and the gradients' norm
    gradients: Gradients  # the buffers that a graph's gradients go to


def shape_of(batch: Batch) -> tuple[object, ...]:
    """Return a value that is equal for batches that can use the same graph."""
    return (batch.expert, batch.strength, *(tensor.shape for tensor in batch.tensors()))


class Graphs:
    def __init__(self, run: Pass, batches: Sequence[Batch]) -> None:
        """Capture a graph for each of `batches`, which are on the GPU and become the graphs' inputs.

        The largest must come first, so that the others fit into the memory that it leaves in the pool.
        """
        self._run = run
        self._buffers: Gradients = {}
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        distinct: dict[tuple[object, ...], Batch] = {}
        for batch in batches:
            distinct.setdefault(shape_of(batch), batch)
        recorder = CudaRecorder()
        with recorder.on_own_stream():
            eager = {shape: self._run_eagerly(batch) for shape, batch in distinct.items()}
            for shape, batch in distinct.items():
                self._graphs[shape] = self._capture(recorder, batch, eager[shape])

    def __contains__(self, batch: Batch) -> bool:
        return shape_of(batch) in self._graphs

    def replay(self, batch: Batch) -> tuple[Tensor, Gradients]:
        graph = self._graphs[shape_of(batch)]
        for graph_input, tensor in zip(graph.inputs, batch.tensors(), strict=True):
            graph_input.copy_(tensor)
        graph.replay()
        copies = torch._foreach_mul(list(graph.gradients.values()), 1)  # the next replay overwrites the buffers
        return graph.loss.clone(), dict(zip(graph.gradients, copies, strict=True))

    def _run_eagerly(self, batch: Batch) -> _EagerResult:
        loss, gradients = self._run(batch)
        buffers = {weight: self._buffers.setdefault(weight, gradient) for weight, gradient in gradients.items()}
        return _EagerResult(_summary(loss, gradients), buffers)

    def _capture(self, recorder: CudaRecorder, batch: Batch, eager: _EagerResult) -> _Graph:
        """Capture one graph, and check that its replay gives the result of the eager pass."""
        loss = torch.empty_like(eager.summary[0])
        outputs = [loss, *eager.gradients.values()]

        def work() -> None:
            new_loss, new_gradients = self._run(batch)
            torch._foreach_copy_(outputs, [new_loss, *(new_gradients[weight] for weight in eager.gradients)])

        try:
            replay = recorder.record(work)
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
        torch._foreach_zero_(outputs)
        replay()
        replayed = _summary(loss, eager.gradients)
        if not torch.allclose(replayed, eager.summary, rtol=_REPLAY_TOLERANCE, equal_nan=True):
            raise CaptureError("its replay gave a different loss or gradient")
        return _Graph(replay, batch.tensors(), loss, eager.gradients)


def _summary(loss: Tensor, gradients: Gradients) -> Tensor:
    return torch.stack([loss, torch.nn.utils.get_total_norm(gradients.values())])
