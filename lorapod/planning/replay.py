"""Which buckets can be replayed as CUDA graphs, and what the graphs cost."""

from collections.abc import Sequence

from lorapod.formats.plan import MAX_CUDA_GRAPHS
from lorapod.hardware.machine import Machine
from lorapod.planning.setups import Setup
from lorapod.planning.workload import Bucket, Workload

_GRAPH_BYTES = 24 * 2**20  # a graph's inputs, and the driver's record of its kernels


def obstacle(workload: Workload, setup: Setup) -> str | None:
    """Return why this set-up cannot use CUDA graphs, as a clause that follows "because". Return None if it can."""
    if setup.offloaded or setup.swaps_experts or setup.sharded:
        return "they need the whole base model to stay on the GPU"
    if workload.process.network.lora_dropout:
        return "they do not work with network.dropout"
    cached_tables = workload.model.spec.cached_position_tables
    if cached_tables is not None and _position_tables(workload) > cached_tables:
        # diffusers would free position tables that a graph still reads.
        return "the job has too many different image sizes"
    return None


def max_buckets(workload: Workload, machine: Machine, setup: Setup, sizes: Sequence[Bucket]) -> int:
    """Return how many of the smallest buckets can have CUDA graphs."""
    if workload.process.model.cuda_graphs is False or machine.is_cpu or obstacle(workload, setup):
        return 0
    return sum(graph_count(workload, sizes[: count + 1]) <= MAX_CUDA_GRAPHS for count in range(len(sizes)))


def graph_count(workload: Workload, sizes: Sequence[Bucket]) -> int:
    """Count the graphs that these buckets need: one for each shape and expert."""
    return sum(size.shapes for size in sizes) * len(workload.trained)


def fixed_bytes(workload: Workload, sizes: Sequence[Bucket], gradient_bytes: int) -> int:
    """Return what the graphs of these buckets hold beside their activations."""
    if not sizes:
        return 0
    return gradient_bytes * len(workload.trained) + graph_count(workload, sizes) * _GRAPH_BYTES


def _position_tables(workload: Workload) -> int:
    """Count the position tables: one for each size of the target, of each control and of each preview's images."""
    trained = {picture for bucket in workload.buckets for picture in enumerate((bucket.size, *bucket.controls))}
    return len(trained) + sum(1 + len(preview.controls) for preview in workload.previews)
