"""What the planner has chosen. The trainer carries it out, and a result shows it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

STREAM_SLOTS = 2  # on the device, for offloaded blocks: one is in use while the other fills
MOST_GRAPHS = 24  # CUDA graphs, one for each shape; batches of further shapes run as usual


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class BucketPlan(_Frozen):
    """For this bucket, and for smaller ones that have no entry of their own."""

    width: int
    height: int
    frames: int
    tokens: int  # of the target and its controls
    checkpointed_blocks: int = 0  # run again in the backward pass
    selective_blocks: int = 0  # the same, but for their attention, whose output is kept
    cuda_graph: bool = False
    estimated_seconds: float = 0


class Plan(_Frozen):
    device: str
    dtype: str
    gpu: str | None = None
    processes: int = 1
    sharded: bool = False
    qtype: str | None = None
    recovery_adapter: str | None = None
    quantized_matmul: bool = False
    qtype_te: str | None = None
    blocks: int = 0
    offloaded_blocks: int = 0
    offloaded_bytes_per_step: int = 0
    idle_expert: Literal["device", "host"] | None = None
    compile: bool = False
    gradient_checkpointing: bool = False  # in any bucket
    buckets: list[BucketPlan] = []  # smallest first
    encoding_pixels: int = 1  # in one batch
    encoding_prompts: int = 1
    tiled_previews: bool = False
    budget_bytes: int = 0
    estimated_peak_bytes: dict[str, int] = {}  # on the device, by phase
    estimated_host_bytes: int = 0
    estimated_seconds_per_step: float = 0
    estimated_compile_seconds: float = 0
    estimated_preview_seconds: float = 0  # of all rounds
    reasons: list[str] = []

    @property
    def precision(self) -> str:
        """Of the frozen weights. Runs that share it train against the same model."""
        return precision_name(self.qtype, self.recovery_adapter)

    def bucket_for(self, tokens: int) -> BucketPlan:
        return next((bucket for bucket in self.buckets if tokens <= bucket.tokens), self.buckets[-1])


def precision_name(qtype: str | None, adapter: str | None) -> str:
    """Checkpoints hold it."""
    return f"{qtype} with a recovery adapter" if adapter else qtype or "unquantised"


def offloaded(blocks: int, count: int) -> list[int]:
    """Which blocks they are: evenly spread, so that those that stay hide the next one's transfer."""
    return [(2 * n + 1) * blocks // (2 * count) for n in range(count)]
