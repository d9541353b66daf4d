"""The replies of a `generate` request, and of its `plan`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

from pydantic import create_model

from lorapod.formats.contract.parts import (
    Closed,
    DownloadLink,
    Ending,
    FileKey,
    OverallFraction,
    Reply,
    ResultQuote,
    RunCost,
    Success,
    Timings,
    Warnings,
    doc,
)
from lorapod.formats.events import PhaseName
from lorapod.formats.generation import GenerationPlan, Placement

# A result has a plan's placement beside its other fields.
_PLAN_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in GenerationPlan.model_fields.items() if name != "placement"
}
if TYPE_CHECKING:
    GeneratePlan = Placement
else:
    GeneratePlan = create_model(
        "GeneratePlan", __base__=Placement, __doc__="How the request is fitted to its machine.", **_PLAN_FIELDS
    )


class GeneratedFile(Closed):
    file: FileKey
    path: Annotated[str, doc("The file on the worker, or its address in the store if the worker does not keep it.")]
    url: NotRequired[DownloadLink]
    sha256: str
    bytes: int


class UsedLora(Closed):
    name: str
    strength: float
    step: int | None


class GeneratedImage(GeneratedFile):
    """A picture or a clip, with the settings that made it."""

    prompt: str
    prompt_index: int
    neg: str
    seed: int
    strength: Annotated[float | None, doc("It is null without a LoRA.")]
    step: Annotated[int | None, doc("The step of the job's save.")]
    loras: list[UsedLora]
    width: int
    height: int
    num_frames: int
    fps: NotRequired[float]
    sample_steps: int
    guidance_scale: float
    sampling_seconds: float


class _GenerateReply(Reply):
    id: Annotated[str, doc("The name of the request's folder in the store.")]
    job_name: str | None
    model: str | None
    images_total: int | None


class GenerateProgressUpdate(_GenerateReply):
    phase: Literal[PhaseName, "inputs"]
    fraction: OverallFraction
    images_done: int
    eta_seconds: int | None
    usd: float | None


class GenerateResult(Success, _GenerateReply):
    finished: Annotated[bool, doc("Whether all pictures are done. A request that reached a limit is a success too.")]
    stop_reason: Ending
    images: list[GeneratedImage]
    sheet: Annotated[GeneratedFile | None, doc("A contact sheet of all the pictures.")]
    store: str | None
    folder: str
    distilled: bool
    was_loaded: Annotated[bool, doc("Whether the worker had the model loaded already.")]
    plan: GeneratePlan | None
    timings: Timings
    cost: RunCost
    warnings: Warnings


class GeneratePlanResult(Success):
    model: str
    pictures: int
    distilled: bool
    was_loaded: bool
    plan: GeneratePlan
    quote: ResultQuote
    warnings: Warnings
