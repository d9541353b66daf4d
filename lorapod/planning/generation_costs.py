"""The memory and the time of generating under one set-up. `benchmarks/generation.py` checks the memory."""

import collections
from dataclasses import dataclass

from lorapod.formats.generation import Shape, TextEncoderPlace
from lorapod.hardware.machine import Machine
from lorapod.planning import start
from lorapod.planning.encoders import (
    TextEncoderMemory,
    control_encoding_bytes,
    decoding_bytes,
    vae_bytes,
)
from lorapod.planning.generation_workload import GenerationWorkload
from lorapod.planning.memory import MemoryModel
from lorapod.planning.setups import Setup, pads_text
from lorapod.planning.timing import TimeModel
from lorapod.planning.workload import Bucket

_SAFETY = 1.005  # times each peak, for what the arithmetic leaves out
_FRAME_BYTES = 8  # of RAM for each pixel that is generated: as an array, and as an image
_CUDNN_MAJORS = (9, 10)  # the compute capabilities at which torch chooses cuDNN's attention
# These speeds are assumed.
_START_SECONDS = 20  # to import the libraries and open the GPU
_PROMPT_SECONDS = 0.1  # beside any copying of the text encoder
_LORA_VALUES_PER_SECOND = 1e8  # to read, check and upload
_DECODING_PASSES = 2  # decoding takes this many times as long as encoding
_SAVED_PIXELS_PER_SECOND = 1e7


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Where the transformers and the text encoder are, and at what precision."""

    setup: Setup
    text: TextEncoderMemory
    text_place: TextEncoderPlace


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a choice takes, in bytes."""

    peaks: dict[str, int]  # on the device, by phase
    host: int
    tiled_shapes: tuple[Shape, ...]

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


class GenerationCosts:
    def __init__(self, workload: GenerationWorkload, machine: Machine) -> None:
        self._workload = workload
        self._machine = machine
        self._memory = MemoryModel(workload)
        self._time = TimeModel(workload, machine)
        # cuDNN takes about a second to plan for each new length. The other backends are faster without padding.
        self.pads_text = pads_text(workload, machine) and machine.gpu.capability[0] in _CUDNN_MAJORS
        self._pictures = collections.Counter(each.padded() if self.pads_text else each for each in workload.previews)
        self._control_bytes = control_encoding_bytes(workload)

    def needs(self, choice: Choice, budget: float) -> Needs:
        """Return the memory. A picture is decoded in tiles if it would otherwise exceed `budget`."""
        workload = self._workload
        memory = self._memory
        weights = memory.weights(choice.setup)
        text = choice.text
        vae = vae_bytes(workload)
        loras = workload.lora_values * workload.itemsize
        takes_turns = choice.text_place == "disk"
        text_in_use = text.weights - text.linear + text.largest_layer if choice.text_place == "host" else text.weights
        text_at_rest = 0 if takes_turns else text_in_use
        held = text_at_rest + weights.device + loras

        sampling = 0
        decoding = 0
        tiled_shapes = set()
        for picture in self._pictures:
            inputs = memory.input_bytes(picture)  # those of the negative prompt, or the latents while they are decoded
            temporaries = picture.rows("both") * workload.lora_temporaries * workload.itemsize
            sampling = max(sampling, vae + weights.unpacking + memory.forward_bytes(picture) + temporaries + inputs)
            whole = decoding_bytes(workload, picture, tiled=False)
            tiled = decoding_bytes(workload, picture, tiled=True)
            is_tiled = tiled < whole and _SAFETY * (held + whole + inputs) > budget
            decoding = max(decoding, inputs + (tiled if is_tiled else whole))
            if is_tiled:
                tiled_shapes.add((*picture.size, picture.frames))

        beside_encoders = 0 if takes_turns else weights.device
        peaks = {
            "loading": vae + max(text_in_use + text.loading, text_at_rest + weights.loading),
            "encoding": vae + beside_encoders + max(text_in_use + text.running, text_at_rest + self._control_bytes),
            "sampling": held + sampling,
            "decoding": held + decoding,
        }
        return Needs(
            peaks={phase: round(size * _SAFETY) for phase, size in peaks.items()},
            host=self._host_bytes(choice),
            tiled_shapes=tuple(sorted(tiled_shapes)),
        )

    def seconds(self, choice: Choice, *, is_loaded: bool) -> dict[str, float]:
        """Return the seconds of each part of the task."""
        workload = self._workload
        pixels = sum(picture.pixels * picture.frames for picture in workload.previews)
        must_load = not is_loaded or choice.text_place == "disk"
        controls = sum(start.vae_seconds(workload, self._machine, self._control_pixels(p)) for p in self._pictures)
        return {
            "starting": 0 if is_loaded else _START_SECONDS,
            "loading": self._loading_seconds() if must_load else 0,
            "encoding": workload.prompts * self._prompt_seconds(choice) + controls,
            "swapping": workload.swaps * workload.lora_values / _LORA_VALUES_PER_SECOND,
            "sampling": sum(count * self._sampling_seconds(choice, each) for each, count in self._pictures.items()),
            "saving": pixels / _SAVED_PIXELS_PER_SECOND,
        }

    def warm_seconds(self, choice: Choice) -> float:
        """Time a warm request for the slowest picture alone, so that a choice does not depend on their number."""
        loading = self._loading_seconds() if choice.text_place == "disk" else 0
        sampling = max(self._sampling_seconds(choice, picture) for picture in self._pictures)
        return loading + self._prompt_seconds(choice) + sampling

    def _host_bytes(self, choice: Choice) -> int:
        workload = self._workload
        weights = self._memory.weights(choice.setup)
        text = choice.text
        process = self._memory.host_bytes(weights, 1) - weights.host
        frames = _FRAME_BYTES * max(picture.pixels * picture.frames for picture in self._pictures)
        streamed = text.linear if choice.text_place == "host" else 0
        working = weights.host + streamed + frames + 4 * workload.lora_values  # LoRAs are read in fp32
        passes_through_host = text.qtype or choice.text_place == "host"
        return process + max(working, text.file_bytes if passes_through_host else 0)

    def _loading_seconds(self) -> float:
        return start.loading_seconds(self._workload) + start.text_encoder_seconds(self._workload)

    def _prompt_seconds(self, choice: Choice) -> float:
        streamed = choice.text.linear if choice.text_place == "host" else 0
        return _PROMPT_SECONDS + self._copying_seconds(streamed)

    def _sampling_seconds(self, choice: Choice, picture: Bucket) -> float:
        weights = self._memory.weights(choice.setup)
        passes = picture.count * self._time.forward_seconds(choice.setup, weights, picture)
        switches = len(self._workload.experts) * self._copying_seconds(weights.switched)
        decoding = _DECODING_PASSES * start.vae_seconds(self._workload, self._machine, picture.pixels * picture.frames)
        return passes + switches + decoding

    def _copying_seconds(self, size: int) -> float:
        return size / (self._machine.gpu.bus_gb_per_second * 1e9)

    def _control_pixels(self, picture: Bucket) -> int:
        if self._workload.model.starts_from_picture:
            return picture.pixels * picture.frames
        return sum(width * height for width, height in picture.controls)
