"""The bytes that the transformers, their LoRA and a step's activations take."""

import functools
import itertools
import math
from dataclasses import dataclass

from lorapod.core.qtypes import EIGHT_BIT, weight_bytes
from lorapod.formats.plan import STREAM_SLOTS, Plan, offloaded
from lorapod.hardware.nvml import GIB
from lorapod.models.architecture import Block, Layer
from lorapod.planning.setups import Precision, Setup
from lorapod.planning.workload import Bucket, Workload

_OPTIMIZER_BYTES = {"adamw8bit": 2.1, "adam8bit": 2.1, "adafactor": 0.5, "prodigy": 16}  # a parameter; Adam's are 8
_ASSISTANT_BYTES = 0.46e9  # FLUX.1 [schnell]'s training adapter
_RECOVERY_RANK = 16
_CONTEXT_BYTES = GIB  # of VRAM, for CUDA and its libraries in one more process
_PROCESS_BYTES = 3 * GIB  # of RAM: torch, CUDA's libraries and the tensors being read


@dataclass(frozen=True)
class Resident:
    device: int  # between steps
    host: int  # pinned, in one process
    streamed: int  # to the device in one forward and backward pass
    switched: int  # to the device when the experts change
    loading: int  # the device's peak before the first step
    unpacking: int  # the largest weight, while it is in use


def precompile_bytes(workload: Workload, plan: Plan) -> int:
    """Return the VRAM of a process that compiles ahead: one block, on the smallest bucket."""
    architecture = workload.architecture
    parameters = architecture.other_parameters + max(
        sum(each.size for each in kind.layers) for kind in architecture.kinds
    )
    items = math.ceil(workload.process.train.batch_size / plan.processes)
    activations = Memory(workload).steps(workload.sizes()[0], items, True, False)[len(architecture.blocks), 0]
    return _CONTEXT_BYTES + parameters * workload.itemsize + activations


def rows_of(layer: Layer, bucket: Bucket) -> int:
    image, text = bucket.tokens, bucket.text_tokens
    return {"image": image, "text": text, "both": image + text, "once": 1}[layer.stream]


class Memory:
    def __init__(self, workload: Workload) -> None:
        architecture = workload.architecture
        self._workload, self._architecture = workload, architecture
        self._blocks = [block for _, block in architecture.blocks]
        process = workload.process
        self._rank, self._itemsize = process.network.lora_rank, workload.itemsize
        self._largest = max(layer.size for block in self._blocks for layer in block.layers)
        self.lora_parameters = self._rank * sum(  # of one expert
            layer.in_features + layer.out_features
            for name, block in architecture.blocks
            for layer in block.layers
            if process.network.network_kwargs.admits(f"{name}.{layer.name}")
        )
        train, self.gradients = process.train, 4 * self.lora_parameters
        self._trained = len(workload.trained)
        each = 4 + _OPTIMIZER_BYTES.get(train.optimizer, 8) + 4 * train.ema_config.use_ema
        self._state = round(self._trained * self.lora_parameters * each)
        self._copies = self._trained * self.lora_parameters * self._itemsize  # what the passes compute with
        # An optimiser that cannot skip a step by itself is undone from a copy of the weights and its state.
        undoing = 4 + _OPTIMIZER_BYTES[train.optimizer] if train.optimizer in _OPTIMIZER_BYTES else 0
        self.update = self.gradients + round(self.lora_parameters * max(undoing, 4 * train.ema_config.use_ema))
        waiting = train.gradient_accumulation > 1 or train.gradient_accumulation_steps > 1
        waiting |= train.diff_output_preservation  # the first pass's gradients wait for the second's
        self._waiting = self._trained * self.gradients * waiting
        self.block_bytes = functools.cache(self._block_bytes)
        self.steps = functools.cache(self._steps)

    def resident(self, setup: Setup) -> Resident:
        sizes, experts = self.block_bytes(setup.precision), len(self._workload.experts)
        moving = [sizes[index] for index in offloaded(len(sizes), setup.offloaded)]
        slots = sum(max(moving[slot::STREAM_SLOTS], default=0) for slot in range(STREAM_SLOTS))
        staying = sum(sizes) - sum(moving)
        # The blocks at which a pass turns round are in their slots already.
        streamed = max(0, 2 * sum(moving) - sum(moving[:STREAM_SLOTS]) - sum(moving[-STREAM_SLOTS:]))
        streamed, switched = (streamed if moving[STREAM_SLOTS:] else 0), sum(moving[:STREAM_SLOTS]) * (experts > 1)
        if setup.sharded:  # a block in use, and the next one's gathered slices beside its own copy
            frozen, host, arriving = experts * staying // setup.processes + 3 * max(sizes), 0, 0
        elif setup.experts_share:
            frozen, host, arriving, switched = staying + slots, experts * sum(sizes), 0, switched + staying
        else:
            frozen, host, arriving = (
                experts * staying + slots,
                experts * sum(moving),
                max(0, max(moving, default=0) - slots),
            )
        frozen += experts * (self._architecture.other_parameters * self._itemsize + self._adapters(setup.precision))
        qtype = setup.precision.qtype
        return Resident(
            device=frozen + self._state + self._copies + self._waiting,
            host=host,
            streamed=streamed,
            switched=switched,
            loading=frozen + max(self._state, arriving + (10 * self._largest if qtype else 0)),
            unpacking=self._largest * (self._itemsize + (0 if qtype in EIGHT_BIT else 2)) if qtype else 0,
        )

    def host(self, resident: Resident, processes: int) -> int:
        """With the copy that a save is written from, and the file's own."""
        per_parameter = 12 if self._workload.process.validation else 2  # the pick, twice in fp32, and its file
        saved = self._state + self._waiting + per_parameter * self._trained * self.lora_parameters
        return processes * (_PROCESS_BYTES + resident.host) + saved + _PROCESS_BYTES // 3

    def forward(self, bucket: Bucket) -> int:
        """Beyond what is resident, for a pass that keeps nothing."""
        shape = self._architecture
        per_token = self._itemsize * (2 * shape.mlp_width + 9.5 * shape.width)
        return round((bucket.tokens + bucket.text_tokens) * per_token) + self.inputs(bucket)

    def _steps(self, bucket: Bucket, items: int, compiled: bool, keeps_mlp: bool) -> dict[tuple[int, int], int]:
        """Beyond what is resident, by the number of whole and of selectively checkpointed blocks."""
        shape, size, count = self._architecture, self._itemsize, len(self._blocks)
        joint = self._blocks[0].joint
        tokens = items * (bucket.tokens + bucket.text_tokens * joint)
        stream = tokens * shape.width * size
        kept_selectively = stream * ((1.02 if joint else 2.04) + keeps_mlp * (1 + self._rank / shape.width))
        gradients = self.lora_parameters * size  # in the activations' dtype until the end of the pass
        each = {id(block): items * self._kept(block, bucket, items, compiled) for block in self._blocks}
        kept = [each[id(block)] for block in self._blocks]
        after = [*itertools.accumulate(reversed(kept), initial=0.0)][::-1]
        working = tokens * size * max(2 * shape.mlp_width + 1.25 * shape.width, 8.25 * shape.width)
        working += items * self.inputs(bucket)

        def peak(whole: int, selective: int) -> int:
            stored = (whole + selective) * stream + selective * kept_selectively
            at_start = stored + after[whole + selective] + 1.5 * stream
            # Among the checkpointed blocks, each one's gradients take the place of what was stored for it.
            at_last = stored + gradients * (count - whole - selective + 1) / count
            at_last += max(kept[whole + selective - 1], max(kept) - stream)  # or a heavier one, with an input less
            if selective:
                at_last -= kept_selectively  # the block that runs again takes these back as its activations
            at_first = gradients + 2 * stream + max(kept)
            at_end = max(at_last, at_first) + (-stream if joint else stream)
            return round(max(max(at_start, at_end) + working, gradients + self.gradients + items * self.inputs(bucket)))

        counts = range(count + 1)
        pairs = [*((n, 0) for n in counts), *((0, n) for n in counts), *((n, count - n) for n in counts)]
        return {pair: peak(*pair) for pair in pairs}

    def _kept(self, block: Block, bucket: Bucket, items: int, compiled: bool) -> float:
        shape, size = self._architecture, self._itemsize
        kept = block.kept_compiled * size / 2 if compiled else block.kept[size]
        per_token = (kept + 0.2) * shape.width + 2 * size * shape.mlp_width
        if items > 1 and block.joint and any(each.stream == "text" for each in block.layers):
            per_token += size * shape.width  # the attention's output, cut into text and image, has to be copied
        text = bucket.text_tokens * (per_token if block.joint else (4 + 2 * size) * shape.width)
        dropout = 2 * (self._workload.process.network.dropout > 0)  # its output and its mask
        low_rank = sum(rows_of(each, bucket) * (self._rank + dropout * each.in_features) for each in block.layers)
        return bucket.tokens * per_token + text + low_rank * size

    def inputs(self, bucket: Bucket) -> int:
        """Latents, noise and rotary angles in a few forms each, and the text's embeddings."""
        shape = self._architecture
        return bucket.tokens * 4096 + bucket.text_tokens * 4 * (shape.text_width + shape.width)

    def _block_bytes(self, precision: Precision) -> list[int]:
        return [
            sum(
                weight_bytes(precision.qtype, each.out_features, each.in_features, self._itemsize)
                for each in block.layers
            )
            for block in self._blocks
        ]

    def _adapters(self, precision: Precision) -> int:
        assistant = (
            _ASSISTANT_BYTES
            * (self._architecture.width / 3072)
            * bool(self._workload.process.model.assistant_lora_path)
        )
        if not precision.adapter:
            return round(assistant)
        features = sum(each.in_features + each.out_features for block in self._blocks for each in block.layers)
        return round(assistant) + features * _RECOVERY_RANK * self._itemsize
