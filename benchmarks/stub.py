"""Run each preset's default job at full size on the stub GPU: `python -m benchmarks.stub`.

The stub computes nothing, so this gives counts and allocator peaks, and no kernel times. Each job is planned for the
GPU that the stub imitates, and runs in a process of its own: attention timing, loading, warm-up, steps in every
bucket, and a preview.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lorapod.formats.plan import Plan
from lorapod.hardware.machine import this_machine
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS
from lorapod.planning.planner import make_plan
from lorapod_trainer.runtime.startup import tune_libraries
from tests.support import stub_gpu

MAX_LAUNCHES = 100  # in a steady step on an H100
MAX_FLUX_KERNELS = 4500
MAX_CUDNN_PLANS = 10  # for each sequence that attends to itself, if the text has no fixed length
_REPLAYED_ON_H100 = ("flux_dev", "flux_schnell", "qwen_image", "wan22_14b")
_MAX_FRAGMENTATION = 2 * GIB  # of the 4 or 5 GiB of a plan's safety margin
_HOST_BYTES = 64 * GIB
_HOST_CORES = 8


@dataclass(frozen=True)
class BucketCounts:
    """The highest counts of a bucket's steady steps."""

    size: tuple[int, int]
    launches: int
    kernels: int
    matrix_products: int
    syncs: int
    uploaded_bytes: int
    host_seconds: float  # of CPU time, in the quickest step


@dataclass(frozen=True, kw_only=True)
class Measured:
    plan: Plan
    buckets: list[BucketCounts]
    warnings: list[str]
    warm_up_compiles: int
    late_compiles: int
    cudnn_plans: int
    illegal_calls: int
    allocated_bytes: int  # the peak of live tensors
    reserved_bytes: int  # the allocator's peak, with the CUDA graphs' pool and all fragmentation


def measure(key: str, photos: str) -> Measured:
    """Run the job in this process, which must be on the stub."""
    import torch
    from torch._dynamo.utils import counters

    from benchmarks import default_job, full_size, planner
    from lorapod.formats import events
    from lorapod_trainer.run.precompile import with_attention
    from lorapod_trainer.runtime import devices
    from lorapod_trainer.runtime.reporter import Reporter

    job = default_job.workload(MODELS[key], default_job.PHOTOS[photos])
    fit = make_plan(job, replace(this_machine("cuda:0"), ram_bytes=_HOST_BYTES, cores=_HOST_CORES))
    device = devices.open_device("cuda:0", torch.bfloat16)
    plan = with_attention(fit, device, None)
    seen: list[events.Event] = []
    family = full_size.family_on(job.model, job.process, device)
    stepper = full_size.stepper_for(family, job.process, plan, job.model.stock_config, Reporter(seen.append))
    stepper.denoiser.longest_text = max(bucket.text_tokens for bucket in job.buckets)
    batches = {bucket: default_job.batches(stepper, job, bucket) for bucket in job.buckets}
    one_of_each = [batch for own in batches.values() for batch in own[: len(job.trained)]]
    stepper.forward_backward.expect(lambda: one_of_each)
    for batch in one_of_each[: len(job.trained)]:  # the warm-up, and each expert's first update
        stepper.step([batch])
    warm_up_compiles = counters["stats"]["unique_graphs"]

    buckets = [_count_steps(stepper, bucket.size, own) for bucket, own in batches.items()]
    planner.preview(stepper, job.previews[0], tiled=plan.tiled_previews)
    counts = stub_gpu.counts()
    return Measured(
        plan=stepper.denoiser.plan,
        buckets=buckets,
        warnings=[event.message for event in seen if isinstance(event, events.Warned)],
        warm_up_compiles=warm_up_compiles,
        late_compiles=counters["stats"]["unique_graphs"] - warm_up_compiles,
        cudnn_plans=counts.cudnn_plans,
        illegal_calls=counts.illegal_calls,
        allocated_bytes=torch.cuda.max_memory_allocated(),
        reserved_bytes=torch.cuda.max_memory_reserved(),
    )


def _count_steps(stepper: Any, size: tuple[int, int], batches: list[Any]) -> BucketCounts:
    steps = []
    seconds = []
    for batch in batches:
        before = stub_gpu.counts()
        started = time.process_time()
        stepper.step([batch])
        seconds.append(time.process_time() - started)
        steps.append(stub_gpu.counts() - before)
    names = ("launches", "kernels", "matrix_products", "syncs", "uploaded_bytes")
    highest = {name: max(getattr(step, name) for step in steps) for name in names}
    return BucketCounts(size=size, host_seconds=min(seconds), **highest)


def misses(key: str, gpu: str, measured: Measured) -> Iterator[str]:
    plan = measured.plan
    buckets = measured.buckets
    yield from measured.warnings
    if measured.late_compiles:
        yield "the model was compiled again after the warm-up"
    if measured.illegal_calls or any(bucket.syncs for bucket in buckets):
        yield "a step or a capture waited for the GPU"
    if measured.allocated_bytes > max(plan.estimated_peak_bytes.values()):
        yield "the peak memory is above the plan's estimate"
    if measured.reserved_bytes > plan.budget_bytes + _MAX_FRAGMENTATION:
        yield "fragmentation takes too much of the plan's safety margin"
    if gpu == "h100" and key in _REPLAYED_ON_H100 and any(bucket.launches > MAX_LAUNCHES for bucket in buckets):
        yield f"more than {MAX_LAUNCHES} launches"
    if gpu == "h100" and key == "flux_dev" and any(bucket.kernels > MAX_FLUX_KERNELS for bucket in buckets):
        yield f"more than {MAX_FLUX_KERNELS} kernels"
    model = MODELS[key]
    sequences = {kind.stream for kind in model.spec.architecture(model.stock_config).kinds} - {"controls"}
    max_plans = MAX_CUDNN_PLANS * len(sequences)
    if not model.spec.text.fixed_length and measured.cudnn_plans > max_plans:
        yield f"more than {max_plans} cuDNN plans"


def report(key: str, gpu: str, measured: Measured) -> Iterator[str]:
    plan = measured.plan
    largest = plan.buckets[-1]
    products = " with 8-bit products" if plan.quantized_matmul else ""
    yield (
        f"{key} on {gpu}: {plan.precision}{products}, "
        f"{'compiled' if plan.compile else 'eager'}, {plan.attention} attention, {plan.offloaded_blocks} blocks "
        f"offloaded, {largest.checkpointed_blocks} fully and {largest.selective_blocks} selectively checkpointed in "
        "the largest bucket"
    )
    for bucket in measured.buckets:
        yield (
            f"  {bucket.size[0]}x{bucket.size[1]}: {bucket.launches} launches, {bucket.kernels} kernels "
            f"({bucket.matrix_products} matrix products), {bucket.syncs} syncs, "
            f"{bucket.uploaded_bytes / 2**20:.0f} MiB uploaded, {bucket.host_seconds:.3f} s of the host's CPU"
        )
    yield (
        f"  compiles: {measured.warm_up_compiles} in the warm-up, {measured.late_compiles} after it; "
        f"cuDNN plans: {measured.cudnn_plans}"
    )
    yield (
        f"  peak GiB: {measured.allocated_bytes / GIB:.1f} allocated, {measured.reserved_bytes / GIB:.1f} reserved, "
        f"{max(plan.estimated_peak_bytes.values()) / GIB:.1f} planned"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="may be repeated (default: all models)")
    parser.add_argument(
        "--gpu", action="append", choices=stub_gpu.GPUS, help="may be repeated (default: h100 and 4090)"
    )
    parser.add_argument("--photos", choices=["mixed", "4:3", "square"], default="mixed", help="the photos' shapes")
    args = parser.parse_args()
    gpu = os.environ.get("STUB_GPU")
    if gpu:  # this is one of the processes that are started below
        tune_libraries()
        measured = measure(args.model[0], args.photos)
        missed = list(misses(args.model[0], gpu, measured))
        print(*report(args.model[0], gpu, measured), *(f"  MISSED: {text}" for text in missed), sep="\n")
        return int(bool(missed))
    codes = []
    for gpu in args.gpu or ("h100", "4090"):
        for key in args.model or MODELS:
            command = [sys.executable, "-m", "benchmarks.stub", "--model", key, "--photos", args.photos]
            codes.append(subprocess.call(command, env=os.environ | stub_gpu.environment(gpu)))
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
