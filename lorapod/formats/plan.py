"""The planner's choices for memory and speed. The trainer carries them out, and the result shows them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

OFFLOAD_BUFFERS = 2  # device buffers for offloaded blocks: one is in use while the other is being filled
MAX_CUDA_GRAPHS = 64  # the limit on CUDA graphs; each batch shape needs its own
_TOKEN_MULTIPLE = 128  # attention kernels work in tiles of this many tokens

AttentionBackend = Literal["cudnn", "flash", "varlen", "efficient", "math"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class BucketPlan(_Frozen):
    """The choices for one bucket. They also apply to smaller buckets that have no entry of their own."""

    width: int
    height: int
    frames: int
    tokens: int  # the target's and its control images' together
    checkpointed_blocks: int = 0  # blocks that are recomputed in the backward pass
    selective_blocks: int = 0  # blocks that are recomputed except for attention, whose output is kept
    cuda_graph: bool = False
    estimated_seconds: float = 0


class Plan(_Frozen):
    """How one job runs on one machine, and what it is estimated to need."""

    device: str
    dtype: str
    gpu: str | None = None
    processes: int = 1
    sharded: bool = False  # whether the frozen weights are divided among the GPUs
    qtype: str | None = None  # the transformer's quantisation
    recovery_adapter: str | None = None  # a frozen LoRA that makes up for the quantisation error
    quantized_matmul: bool = False
    qtype_te: str | None = None  # the text encoder's quantisation
    blocks: int = 0
    offloaded_blocks: int = 0  # blocks that stay in RAM and are copied to the device when needed
    offloaded_bytes_per_step: int = 0
    idle_expert: Literal["device", "host"] | None = None  # where the expert that is not being trained is kept
    compile: bool = False
    attention: AttentionBackend | None = None  # the trainer times the backends on a GPU; None is torch's choice
    spare_attention: AttentionBackend | None = None  # the fallback if gradients are repeatedly not finite
    padded_text: bool = False  # whether captions of all lengths are padded to one shape
    gradient_checkpointing: bool = False  # whether any bucket uses it
    keeps_mlp_output: bool = False  # whether selective blocks keep the MLP's output as well as attention's
    buckets: list[BucketPlan] = []  # smallest first
    encoding_pixels: int = 1  # pixels in one batch of the VAE
    encoding_prompts: int = 1  # prompts in one batch of the text encoder
    tiled_previews: bool = False
    budget_bytes: int = 0
    estimated_peak_bytes: dict[str, int] = {}  # on the device, by phase
    estimated_graph_bytes: int = 0  # the share of the training and preview peaks that CUDA graphs take
    # The peak of the eager steps that run while the blocks compile. If None, the first step waits for compilation.
    estimated_eager_start_bytes: int | None = None
    estimated_host_bytes: int = 0
    estimated_seconds_per_step: float = 0
    estimated_compile_seconds: float = 0
    estimated_capture_seconds: float = 0  # for all CUDA graphs together
    estimated_preview_seconds: float = 0  # for all rounds of previews together
    reasons: list[str] = []

    @property
    def precision(self) -> str:
        """The precision of the frozen weights. Runs with the same precision train against the same model."""
        return precision_name(self.qtype, self.recovery_adapter)

    @property
    def fuses_layers(self) -> bool:
        """Whether layers that share an input are fused. That needs whole, unquantised weights on the device."""
        return not (self.qtype or self.offloaded_blocks or self.sharded or self.idle_expert == "host")

    @property
    def can_precompile(self) -> bool:
        """Whether the blocks can be compiled from their shapes alone, before the weights are loaded."""
        return self.compile and compiles_from_shapes(self.sharded, self.recovery_adapter)

    @property
    def peak_before_training(self) -> int:
        """The peak bytes on the device before the first step. CUDA graphs are captured after the first previews."""
        peaks = self.estimated_peak_bytes
        first_previews = peaks.get("previews", 0) - self.estimated_graph_bytes
        return max(peaks["encoding"], peaks["loading"], first_previews)

    def bucket_for(self, tokens: int) -> BucketPlan:
        """Return the smallest bucket that holds this many tokens, or else the largest."""
        return next((bucket for bucket in self.buckets if tokens <= bucket.tokens), self.buckets[-1])


def compiles_from_shapes(is_sharded: bool, recovery_adapter: str | None) -> bool:
    """Return whether a block can be built without the model's files and without the other processes."""
    return not (is_sharded or recovery_adapter)


def precision_name(qtype: str | None, adapter: str | None) -> str:
    """Name the precision of the frozen weights. Checkpoints store this text, so it must not change."""
    if adapter:
        return f"{qtype} with a recovery adapter"
    return qtype or "unquantised"


def padded_length(image_tokens: int, text_tokens: int, token_multiple: int = 1) -> int:
    """Return the length to pad a text to, so that buckets of nearly one size have the same number of tokens in all.

    There is always some padding, so that no kernel meets an empty sequence. The length includes the tokens with which
    the transformer fills up the image and the text to `token_multiple`.
    """
    filler = -image_tokens % token_multiple + -text_tokens % token_multiple
    total = ((image_tokens + text_tokens + filler) // _TOKEN_MULTIPLE + 1) * _TOKEN_MULTIPLE
    return total - image_tokens


def offloaded_block_indexes(blocks: int, count: int) -> list[int]:
    """Return the indexes of the `count` blocks to offload, out of `blocks`.

    They are spread evenly, so that each one's transfer overlaps with the work of the blocks that stay on the device.
    """
    return [(2 * part + 1) * blocks // (2 * count) for part in range(count)]  # the middle block of each equal part
