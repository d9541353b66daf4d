"""The task that the worker gives to the generating process, and the plan within it.

A clip counts as a picture here. All paths are local.
"""

import json
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, model_validator

from lorapod.config.samples import PreviewRequest
from lorapod.formats.plan import Plan
from lorapod.models import MODELS, RECOVERY

# "device": it stays there. "host": its layers stay in RAM, and each is copied to the device for its turn.
# "disk": it and the transformers take turns on the device, so every task loads both.
TextEncoderPlace = Literal["device", "host", "disk"]
Shape = tuple[int, int, int]  # width, height, frames


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Placement(_Frozen):
    """How the weights are held. A process has one placement for life. The fields mean what they do in `Plan`."""

    device: str
    dtype: str
    qtype: str | None = None
    recovery_adapter: str | None = None
    quantized_matmul: bool = False
    qtype_te: str | None = None
    blocks: int = 0
    offloaded_blocks: int = 0
    idle_expert: Literal["device", "host"] | None = None
    padded_text: bool = False
    text_encoder: TextEncoderPlace = "device"

    def as_plan(self) -> Plan:
        """Return the same choices in the form that the trainer's loader takes."""
        return Plan(**self.model_dump(exclude={"text_encoder"}))


class GenerationPlan(_Frozen):
    """How one task runs on one machine, and what it is estimated to need."""

    placement: Placement
    tiled_shapes: tuple[Shape, ...] = ()  # the pictures that the VAE decodes in tiles
    gpu: str | None = None
    budget_bytes: int = 0
    estimated_peak_bytes: dict[str, int] = {}  # on the device, by phase
    estimated_host_bytes: int = 0
    reasons: tuple[str, ...] = ()


class Base(_Frozen):
    """The model that the LoRAs go on."""

    model: str  # its key
    # A folder for each of the model's components. A transformer may be a single file, or the distilled sibling's.
    # The plan's recovery adapter is under RECOVERY. Anything else, such as a training adapter, is never read.
    weights: dict[str, Path]
    plan: GenerationPlan

    @property
    def used_weights(self) -> dict[str, Path]:
        recovery = [RECOVERY] if self.plan.placement.recovery_adapter else []
        return {name: self.weights[name] for name in (*MODELS[self.model].components, *recovery)}


class AppliedLora(_Frozen):
    """A LoRA or LoKr in any form that `from_lora` takes."""

    name: str  # for the picture's metadata, so never a path or a link
    files: dict[str, Path]  # by the expert's component, such as "transformer". An expert without a file is unchanged
    strength: float = 1


class PictureTask(_Frozen):
    """One picture or clip to generate."""

    request: PreviewRequest  # its `strength` multiplies that of each LoRA
    loras: tuple[AppliedLora, ...] = ()
    path: Path  # of the file to write, with the suffix that `suffix_for` gives
    metadata: dict[str, JsonValue] = {}  # more entries for the file's JSON, such as the LoRA's training step

    @property
    def shape(self) -> Shape:
        return self.request.width, self.request.height, self.request.frames

    def strength_of(self, lora: AppliedLora) -> float:
        return self.request.strength * lora.strength

    @model_validator(mode="after")
    def _check_suffix(self) -> Self:
        if self.path.suffix != suffix_for(self.request):
            raise ValueError(f"{self.path.name} must end in {suffix_for(self.request)}")
        return self


class GenerationTask(_Frozen):
    base: Base
    pictures: tuple[PictureTask, ...]
    match_target_res: bool = False  # as in a job file's `model_kwargs`
    max_pixels: int  # of a control image

    def to_line(self) -> str:
        """Return one line of JSON. Paths become absolute, as the process may have another working folder."""
        return json.dumps(self.model_dump(), default=lambda path: os.fspath(path.absolute()))

    @classmethod
    def from_line(cls, line: str) -> Self:
        return cls.model_validate(json.loads(line))  # pydantic's own parser refuses a file name that is not Unicode


def suffix_for(request: PreviewRequest) -> str:
    return ".mp4" if request.frames > 1 else ".png"
