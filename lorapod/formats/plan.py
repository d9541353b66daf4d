"""What the planner has chosen. The trainer carries it out, and a result shows it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

STREAM_SLOTS = 2  # on the device, for offloaded blocks: one is in use while the other fills
MOST_GRAPHS = 64  # CUDA graphs, one for each shape of batch
_TOKEN_MULTIPLE = 128  # attention kernels work in tiles of this many tokens

AttentionBackend = Literal["cudnn", "flash", "varlen", "efficient", "math"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class BucketPlan(_Frozen):
    """For this bucket, and for smaller ones that have no entry of their own."""

    width: int
    height: int
    frames: int
    tokens: int  # of the target and its controls
    checkpointed_blocks: int = 0  # run again in the backward pass
    selective_blocks: int = 0  # the same, except for their attention, whose output is kept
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
    attention: AttentionBackend | None = None  # the trainer times the backends on a GPU; None is torch's choice
    spare_attention: AttentionBackend | None = None  # to change to, if gradients are repeatedly not finite
    padded_text: bool = False  # captions of all lengths get one shape
    gradient_checkpointing: bool = False  # in any bucket
    keeps_mlp_output: bool = False  # in selective blocks, beside attention's
    buckets: list[BucketPlan] = []  # smallest first
    encoding_pixels: int = 1  # in one batch
    encoding_prompts: int = 1
    tiled_previews: bool = False
    budget_bytes: int = 0
    estimated_peak_bytes: dict[str, int] = {}  # on the device, by phase
    estimated_graph_bytes: int = 0  # the CUDA graphs' part of the peaks of training and previews
    # The peak of the eager steps that are taken while the blocks compile. With None, the first step waits instead.
    estimated_eager_start_bytes: int | None = None
    estimated_host_bytes: int = 0
    estimated_seconds_per_step: float = 0
    estimated_compile_seconds: float = 0
    estimated_capture_seconds: float = 0  # of all CUDA graphs
    estimated_preview_seconds: float = 0  # of all rounds
    reasons: list[str] = []

    @property
    def precision(self) -> str:
        """Of the frozen weights. Runs that share it train against the same model."""
        return precision_name(self.qtype, self.recovery_adapter)

    @property
    def joins_layers(self) -> bool:
        """Whether layers that share an input run as one. Only weights that stay on the device as they are can."""
        return not (self.qtype or self.offloaded_blocks or self.sharded or self.idle_expert == "host")

    @property
    def can_precompile(self) -> bool:
        """Whether the blocks can be compiled from their shapes alone, before the weights are there."""
        return self.compile and compiles_from_shapes(self.sharded, self.recovery_adapter)

    @property
    def peak_before_training(self) -> int:
        """The most bytes on the device before the first step. The graphs are captured after the first previews."""
        peaks = self.estimated_peak_bytes
        return max(peaks["encoding"], peaks["loading"], peaks.get("previews", 0) - self.estimated_graph_bytes)

    def bucket_for(self, tokens: int) -> BucketPlan:
        return next((bucket for bucket in self.buckets if tokens <= bucket.tokens), self.buckets[-1])


def compiles_from_shapes(is_sharded: bool, recovery_adapter: str | None) -> bool:
    """Return whether a block can be built without the model's files and without the other processes."""
    return not (is_sharded or recovery_adapter)


def precision_name(qtype: str | None, adapter: str | None) -> str:
    """Checkpoints hold it."""
    return f"{qtype} with a recovery adapter" if adapter else qtype or "unquantised"


def padded_length(image_tokens: int, text_tokens: int) -> int:
    """Return the length to pad a text to, so that buckets of nearly one size have the same number of tokens in all.

    There is always some padding, so that no kernel meets an empty sequence.
    """
    total = ((image_tokens + text_tokens) // _TOKEN_MULTIPLE + 1) * _TOKEN_MULTIPLE
    return total - image_tokens


def offloaded(blocks: int, count: int) -> list[int]:
    """Which blocks they are: evenly spread, so that those that stay hide the next one's transfer."""
    return [(2 * n + 1) * blocks // (2 * count) for n in range(count)]
