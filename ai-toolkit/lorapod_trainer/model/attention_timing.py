"""Finding the fastest attention backend on this GPU, for the job's own shapes. It takes a few seconds."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorapod.formats.plan import AttentionBackend, Plan, padded_length
from lorapod.planning.workload import Bucket, Workload
from lorapod_trainer.layers.attention import Attention, Padding
from lorapod_trainer.runtime import devices
from lorapod_trainer.runtime.reporter import one_line

log = logging.getLogger(__name__)
Timings = dict[AttentionBackend, float]  # seconds for a forward and a backward pass

# An earlier backend is kept unless a later one is clearly faster. So timing noise seldom changes the choice, and the
# next job can reuse the compiled code.
_BACKENDS: tuple[AttentionBackend, ...] = ("cudnn", "flash", "efficient")
_PADDED_BACKENDS: tuple[AttentionBackend, ...] = ("varlen", "cudnn", "efficient")
_CLEARLY_FASTER = 0.95
# `varlen` may use cuDNN's kernels too, so those that cannot come first.
_SPARE_BACKENDS: tuple[AttentionBackend, ...] = ("flash", "efficient", "varlen", "cudnn")
_REPEATS = 3
_CHECKED_QUERIES = 128
_CHECKED_HEADS = 2
_TOLERANCE = 0.03  # of the relative error; rounding to bf16 gives about 0.003
_PADDING_VALUE = 100  # so that a backend that attends to padding is far off


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The size of one call of attention."""

    items: int
    image_tokens: int
    text_tokens: int  # that attend with the image
    padding_tokens: int
    heads: int
    head_width: int


def time_backends(workload: Workload, plan: Plan, device: torch.device) -> Timings:
    """Time the smallest and the largest bucket. A backend that fails, or gives a wrong result, is left out."""
    buckets = workload.sizes()
    shapes = [_shape_of(bucket, workload, plan) for bucket in dict.fromkeys((buckets[0], buckets[-1]))]
    backends = _PADDED_BACKENDS if plan.padded_text else _BACKENDS
    timings: Timings = {}
    for backend in backends:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch lists why it cannot use each of the others
                timings[backend] = sum(_time(Attention(backend), shape, plan, device) for shape in shapes)
        except (RuntimeError, ArithmeticError) as error:
            log.info("The %s attention backend is not used: %s", backend, one_line(error, 200))
    devices.release_memory(device)
    return timings


def _shape_of(bucket: Bucket, workload: Workload, plan: Plan) -> AttentionShape:
    architecture = workload.architecture
    text_tokens = bucket.rows(architecture.stream) - bucket.tokens
    padding_tokens = 0
    if plan.padded_text:
        padding_tokens = padded_length(bucket.tokens, text_tokens, bucket.latent.token_multiple) - text_tokens
    return AttentionShape(
        items=math.ceil(workload.process.train.batch_size / plan.processes),
        image_tokens=bucket.tokens,
        text_tokens=text_tokens,
        padding_tokens=padding_tokens,
        heads=architecture.heads,
        head_width=architecture.width // architecture.heads,
    )


def with_fastest(plan: Plan, timings: Timings) -> Plan:
    """Return the plan with its attention backend, and with the one to change to if gradients are not finite."""
    if not timings:
        reason = "torch chooses the attention backend, because no backend passed the check on this GPU."
        return plan.model_copy(update={"reasons": [*plan.reasons, reason]})
    best = next(iter(timings))
    for backend, seconds in timings.items():
        if seconds < _CLEARLY_FASTER * timings[best]:
            best = backend
    spare = next((backend for backend in _SPARE_BACKENDS if backend in timings and backend != best), None)
    measured = ", ".join(f"{backend} {1000 * seconds:.2f} ms" for backend, seconds in timings.items())
    reason = f"Attention uses the {best} backend. The backends that passed the check took these times: {measured}."
    return plan.model_copy(update={"attention": best, "spare_attention": spare, "reasons": [*plan.reasons, reason]})


def relative_error(attention: Attention, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> float:
    """Compare the output and the three gradients with the definition of attention in fp32.

    The loss depends on only a few queries, so the reference needs no matrix of all pairs of tokens.
    """
    inputs, padding = _random_inputs(shape, dtype, device)
    real_tokens = shape.image_tokens + shape.text_tokens
    queries = slice(0, real_tokens, max(1, real_tokens // _CHECKED_QUERIES))
    output = attention(inputs[0], inputs[1], inputs[2], padding)
    gradient = torch.zeros_like(output)
    gradient[:, queries] = torch.randn_like(gradient[:, queries])
    gradients = torch.autograd.grad(output, inputs, gradient)

    checked = (slice(None), slice(real_tokens), slice(_CHECKED_HEADS))
    query, key, value = (tensor.detach()[checked].float().requires_grad_() for tensor in inputs)
    scores = torch.einsum("bqhw,bkhw->bhqk", query[:, queries], key) / math.sqrt(shape.head_width)
    expected = torch.einsum("bhqk,bkhw->bqhw", scores.softmax(-1), value)
    expected_gradients = torch.autograd.grad(expected, (query, key, value), gradient[checked][:, queries].float())

    results = [output[checked][:, queries], *(tensor[checked] for tensor in gradients)]
    pairs = zip(results, (expected, *expected_gradients), strict=True)
    errors = [(result.float() - reference).norm() / reference.norm() for result, reference in pairs]
    errors += [0 * tensor.sum(dtype=torch.float32) for tensor in (output, *gradients)]  # NaN if any element is
    return torch.stack(errors).max().item()


def _time(attention: Attention, shape: AttentionShape, plan: Plan, device: torch.device) -> float:
    """Return the seconds of one forward and backward pass. Raise if the result is wrong."""
    dtype = devices.DTYPES[plan.dtype]
    error = relative_error(attention, shape, dtype, device)  # this also warms the backend up
    if not error < _TOLERANCE:
        raise ArithmeticError(f"its result has a relative error of {error:.2g}")
    inputs, padding = _random_inputs(shape, dtype, device)
    gradient = torch.randn_like(inputs[0])
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    # In training, the GPU's work hides the time of the host's launches. An untimed first pass does the same here.
    for repeat in range(1 + _REPEATS):
        if repeat == 1:
            start.record()
        torch.autograd.grad(attention(inputs[0], inputs[1], inputs[2], padding), inputs, gradient)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / _REPEATS


def _random_inputs(
    shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> tuple[Sequence[Tensor], Padding | None]:
    """Return a query, a key and a value, and their padding."""
    real_tokens = shape.image_tokens + shape.text_tokens
    size = (shape.items, real_tokens + shape.padding_tokens, shape.heads, shape.head_width)
    query, key, value = (torch.randn(size, dtype=dtype, device=device) for _ in range(3))
    value[:, real_tokens:] = _PADDING_VALUE
    padding = None
    if shape.padding_tokens:
        text_mask = torch.arange(shape.text_tokens + shape.padding_tokens, device=device) < shape.text_tokens
        padding = Padding.of(text_mask.expand(shape.items, -1), shape.image_tokens, dtype)
    return [tensor.requires_grad_() for tensor in (query, key, value)], padding
