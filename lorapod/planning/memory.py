"""The bytes that the transformers, their LoRA and a step's activations take.

The activations' factors come from traces. `benchmarks/planner.py` compares the results with full-size jobs.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lorapod.config.trained_layers import trained_network
from lorapod.core.qtypes import EIGHT_BIT, weight_bytes
from lorapod.formats.plan import OFFLOAD_BUFFERS, Plan, offloaded_block_indexes
from lorapod.hardware.nvml import GIB
from lorapod.models.architecture import Block, Layer
from lorapod.planning.adapter_costs import largest_temporaries, layer_cost, trained_parameters
from lorapod.planning.setups import Precision, Setup
from lorapod.planning.workload import Bucket, Workload

_FP32 = 4  # bytes
# The optimiser's state, in bytes for each parameter.
_ADAM_STATE_BYTES = 8
_OTHER_STATE_BYTES = {"adamw8bit": 2.1, "adam8bit": 2.1, "adafactor": 0.5, "prodigy": 16}
_RECOVERY_RANK = 16
_QUANTISING_BYTES = 10  # for each weight of the layer that is being quantised
_INPUT_BYTES_PER_TOKEN = 4096  # latents, noise and rotary angles, in a few forms each
_CONTEXT_BYTES = GIB  # of VRAM, for CUDA and its libraries in one more process
_PROCESS_BYTES = 3 * GIB  # of RAM in each trainer process: torch, CUDA's libraries and the tensors being read
_SPARE_HOST_BYTES = GIB


class CheckpointedBlocks(NamedTuple):
    """How many blocks are checkpointed. The whole ones come first in the transformer, then the selective ones."""

    whole: int  # keep only their input, and run again in the backward pass
    selective: int  # also keep their attention's output, and perhaps their MLP's


@dataclass(frozen=True)
class WeightMemory:
    """Where the weights and the optimiser's state are, and what is moved. All in bytes."""

    device: int  # between steps
    host: int  # pinned, in one process
    streamed: int  # to the device in one forward and backward pass
    switched: int  # to the device when the experts change
    loading: int  # the device's peak before the first step
    unpacking: int  # the largest quantised weight, while it is in use


def precompile_bytes(workload: Workload, plan: Plan) -> int:
    """Return the VRAM of a process that compiles ahead: one block of each kind in a graph, on the smallest bucket."""
    architecture = workload.architecture
    parameters = architecture.other_parameters + max(sum(kind.size for kind in kinds) for kinds in architecture.graphs)
    items = math.ceil(workload.process.train.batch_size / plan.processes)
    peaks = MemoryModel(workload).step_peaks(workload.sizes()[0], items, compiled=True, keeps_mlp=False)
    activations = peaks[len(architecture.blocks), 0]
    return _CONTEXT_BYTES + parameters * workload.itemsize + activations


class MemoryModel:
    """One workload's memory under any set-up. A search asks the same questions often, so answers are cached."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._architecture = workload.architecture
        self._blocks = [block for _, block in workload.architecture.blocks]
        self._rank = workload.process.network.lora_rank
        self._adapter_temporaries = largest_temporaries(workload.process.network, workload.architecture)
        self._itemsize = workload.itemsize
        self._largest_layer = max(layer.size for block in self._blocks for layer in block.layers)

        # These three are for one expert.
        self.lora_parameters = trained_parameters(
            trained_network(workload.model, workload.process), workload.architecture
        )
        self.gradient_bytes = _FP32 * self.lora_parameters
        self.update_bytes = self._update_bytes()

        train = workload.process.train
        self._trained_parameters = len(workload.trained) * self.lora_parameters
        state_bytes = _OTHER_STATE_BYTES.get(train.optimizer, _ADAM_STATE_BYTES)
        ema_bytes = _FP32 if train.ema_config.use_ema else 0
        self._state_bytes = round(self._trained_parameters * (_FP32 + state_bytes + ema_bytes))
        # With preservation, the first pass's gradients wait for the second's.
        accumulates = (
            train.gradient_accumulation > 1 or train.gradient_accumulation_steps > 1 or train.diff_output_preservation
        )
        self._accumulated_bytes = _FP32 * self._trained_parameters if accumulates else 0

        self._block_bytes = functools.cache(self._compute_block_bytes)
        self.weights = functools.cache(self._compute_weights)
        self.step_peaks = functools.cache(self._compute_step_peaks)

    def host_bytes(self, weights: WeightMemory, processes: int) -> int:
        """Return the RAM of all processes. It includes the copy that a save is written from, and the file itself."""
        # With validation, the best checkpoint is held twice in fp32, and has a file too.
        per_parameter = 12 if self._workload.process.validation else 2
        saving = self._state_bytes + self._accumulated_bytes + per_parameter * self._trained_parameters
        return processes * (_PROCESS_BYTES + weights.host) + saving + _SPARE_HOST_BYTES

    def forward_bytes(self, bucket: Bucket) -> int:
        """Return the peak, beyond the weights, of a pass that keeps nothing for a backward pass."""
        per_token = self._itemsize * (self._architecture.forward_temporaries + self._adapter_temporaries)
        return round((bucket.tokens + bucket.text_tokens) * per_token) + self.input_bytes(bucket)

    def overwriting_bytes(self, precision: Precision) -> int:
        """Return the peak, beyond the weights, while they are overwritten with a distilled model's or restored."""
        is_converted = precision.qtype or self._workload.process.model.assistant_lora_path
        return self._largest_layer * (self._itemsize + (_QUANTISING_BYTES if is_converted else 0))

    def input_bytes(self, bucket: Bucket) -> int:
        """Return the size of one item's inputs, with the text's embeddings."""
        per_text_token = _FP32 * (self._architecture.text_width + self._architecture.width)
        return bucket.tokens * _INPUT_BYTES_PER_TOKEN + bucket.text_tokens * per_text_token

    def _update_bytes(self) -> int:
        """Return the peak of an optimiser update, beyond the weights and their state."""
        train = self._workload.process.train
        temporary: float = _FP32 if train.ema_config.use_ema else 0
        if train.optimizer in _OTHER_STATE_BYTES:
            # These cannot skip a step by themselves, so a step is undone from a copy of the weights and the state.
            temporary = _FP32 + _OTHER_STATE_BYTES[train.optimizer]
        return self.gradient_bytes + round(self.lora_parameters * temporary)

    def _compute_weights(self, setup: Setup) -> WeightMemory:
        experts = len(self._workload.experts)
        sizes = self._block_bytes(setup.precision)
        moving = [sizes[index] for index in offloaded_block_indexes(len(sizes), setup.offloaded)]
        staying = sum(sizes) - sum(moving)
        slots = sum(max(moving[slot::OFFLOAD_BUFFERS], default=0) for slot in range(OFFLOAD_BUFFERS))
        switched = sum(moving[:OFFLOAD_BUFFERS]) if experts > 1 else 0
        arriving = 0  # a block that is on the device only while it loads
        if setup.sharded:
            # Beside its slices, a process holds the block in use, and the next one's gathered slices and their copy.
            frozen = experts * staying // setup.processes + 3 * max(sizes)
            host = 0
        elif setup.swaps_experts:
            frozen = staying + slots
            host = experts * sum(sizes)
            switched += staying
        else:
            frozen = experts * staying + slots
            host = experts * sum(moving)
            arriving = max(0, max(moving, default=0) - slots)
        outside_blocks = self._architecture.other_parameters * self._itemsize
        frozen += experts * (outside_blocks + self._frozen_adapter_bytes(setup.precision))

        unpacking = 0
        qtype = setup.precision.qtype
        if qtype:
            arriving += _QUANTISING_BYTES * self._largest_layer
            unpacking = self._largest_layer * self._itemsize
            if qtype not in EIGHT_BIT:
                unpacking += 2 * self._largest_layer  # packed bits are spread out first
        working_copies = self._trained_parameters * self._itemsize  # the LoRA as the passes compute with it
        return WeightMemory(
            device=frozen + self._state_bytes + working_copies + self._accumulated_bytes,
            host=host,
            streamed=_streamed_bytes(moving),
            switched=switched,
            loading=frozen + max(self._state_bytes, arriving),
            unpacking=unpacking,
        )

    def _compute_step_peaks(
        self, bucket: Bucket, items: int, *, compiled: bool, keeps_mlp: bool
    ) -> dict[tuple[int, int], int]:
        """Return a step's peak beyond the weights, for each `CheckpointedBlocks` that the search may try."""
        width = self._architecture.width
        depth = len(self._blocks)
        joint = self._architecture.stream == "both"
        tokens = items * bucket.rows(self._architecture.stream)
        hidden = tokens * width * self._itemsize  # the largest hidden states between two blocks
        inputs = items * self.input_bytes(bucket)
        gradients = self.lora_parameters * self._itemsize  # in the activations' dtype until the end of the pass
        temporaries = tokens * self._itemsize * self._architecture.backward_temporaries
        temporaries += inputs + tokens * self._itemsize * self._adapter_temporaries

        # What each block keeps for the backward pass: its input if it is checkpointed, more if that is selective, and
        # most if it is not checkpointed at all.
        block_inputs = self._for_each_block(lambda kind: items * bucket.rows(kind.stream) * width * self._itemsize)
        kept_selectively = self._for_each_block(lambda kind: items * self._selective_bytes(kind, bucket, keeps_mlp))
        kept = self._for_each_block(lambda kind: items * self._kept_bytes(kind, bucket, items, compiled))
        inputs_before = list(itertools.accumulate(block_inputs, initial=0.0))
        selective_before = list(itertools.accumulate(kept_selectively, initial=0.0))
        kept_from = list(itertools.accumulate(reversed(kept), initial=0.0))[::-1]  # by this block and all later ones
        heaviest = max(kept)

        def peak(whole: int, selective: int) -> int:
            """Take the highest of the moments of the backward pass at which the peak can be."""
            checkpointed = whole + selective
            stored = inputs_before[checkpointed] + selective_before[checkpointed] - selective_before[whole]
            at_start = stored + kept_from[checkpointed] + 1.5 * hidden
            # Among the checkpointed blocks, each one's gradients take the place of what was stored for it.
            at_last_checkpoint = stored + gradients * (depth - checkpointed + 1) / depth
            at_last_checkpoint += max(kept[checkpointed - 1], heaviest - hidden)  # a heavier one has one input less
            if selective:  # the block that runs again takes these as its activations
                at_last_checkpoint -= kept_selectively[checkpointed - 1]
            at_first_block = gradients + 2 * hidden + heaviest
            recomputing = max(at_last_checkpoint, at_first_block) + (-hidden if joint else hidden)
            converting_gradients = gradients + self.gradient_bytes + inputs
            return round(max(max(at_start, recomputing) + temporaries, converting_gradients))

        peaks = {}
        for count in range(depth + 1):
            for choice in ((count, 0), (0, count), (count, depth - count)):
                peaks[choice] = peak(*choice)
        return peaks

    def _for_each_block(self, bytes_of: Callable[[Block], float]) -> list[float]:
        by_kind = {id(kind): bytes_of(kind) for kind in self._architecture.kinds}
        return [by_kind[id(block)] for block in self._blocks]

    def _selective_bytes(self, block: Block, bucket: Bucket, keeps_mlp: bool) -> float:
        """Return what a selective block keeps of one item, beside its input."""
        width = self._architecture.width
        attention_outputs = 2.04 if block.has_cross_attention else 1.02
        mlp_output = 1 + self._rank / width if keeps_mlp else 0
        return bucket.rows(block.stream) * width * self._itemsize * (attention_outputs + mlp_output)

    def _kept_bytes(self, block: Block, bucket: Bucket, items: int, compiled: bool) -> float:
        """Return what a block that is not checkpointed keeps of one item for the backward pass."""
        width = self._architecture.width
        itemsize = self._itemsize
        per_feature = block.kept_compiled * itemsize / 2 if compiled else block.kept[itemsize]
        per_token = (per_feature + 0.2) * width + itemsize * self._architecture.kept_in_mlp
        if items > 1 and block.joint and any(layer.stream == "text" for layer in block.layers):
            per_token += itemsize * width  # the attention's output, cut into text and image, has to be copied
        attended_text = bucket.text_tokens * (4 + 2 * itemsize) * width if block.has_cross_attention else 0
        network = self._workload.process.network
        lora_values = sum(bucket.rows(layer.stream) * layer_cost(network, layer).kept for layer in block.layers)
        return bucket.rows(block.stream) * per_token + attended_text + lora_values * itemsize

    def _compute_block_bytes(self, precision: Precision) -> list[int]:
        def layer_bytes(layer: Layer) -> int:
            return weight_bytes(precision.qtype, layer.out_features, layer.in_features, self._itemsize)

        return [sum(map(layer_bytes, block.layers)) for block in self._blocks]

    def _frozen_adapter_bytes(self, precision: Precision) -> int:
        """Return the size of one expert's training adapter and recovery adapter."""
        rank = 0
        if self._workload.process.model.assistant_lora_path:
            rank += self._workload.model.training_adapter_rank
        if precision.adapter:
            rank += _RECOVERY_RANK
        features = sum(layer.in_features + layer.out_features for block in self._blocks for layer in block.layers)
        return features * rank * self._itemsize


def _streamed_bytes(moving: list[int]) -> int:
    """Return what offloaded blocks of these sizes send to the device in one forward and backward pass."""
    if len(moving) <= OFFLOAD_BUFFERS:
        return 0
    # The blocks at which a pass turns round are in their slots already.
    return 2 * sum(moving) - sum(moving[:OFFLOAD_BUFFERS]) - sum(moving[-OFFLOAD_BUFFERS:])
