"""The replies of the actions that take `train`'s params."""

from typing import Annotated, Literal, NotRequired

from pydantic import ConfigDict

from lorapod.formats.contract.parts import (
    Closed,
    DatasetReport,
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
from lorapod.formats.plan import Plan


class ResultFile(Closed):
    file: FileKey
    path: Annotated[str, doc("The stored file, if the store is a folder. Otherwise the file on the worker.")]
    url: NotRequired[DownloadLink]


class ResultLora(ResultFile):
    sha256: str
    bytes: int
    step: NotRequired[int]
    expert: NotRequired[Annotated[str, doc("For Wan 2.2: high_noise or low_noise.")]]


class ResultPreview(ResultFile):
    step: int
    prompt: str
    sha256: NotRequired[str]


class SaveFile(Closed):
    """A LoRA of a save."""

    file: FileKey
    step: int
    path: NotRequired[str]
    url: NotRequired[DownloadLink]
    sha256: NotRequired[str]
    bytes: NotRequired[int]
    expert: NotRequired[str]


class ResultSave(Closed):
    """The LoRAs of one step. Only a previewed save has scores."""

    step: int
    loras: list[SaveFile]
    likeness: NotRequired[float]
    copying: NotRequired[float]
    drift: NotRequired[float]


class ResultLoss(Closed):
    """The probe loss before training, and at the latest probe."""

    first: float | None
    last: float | None
    best_validation: NotRequired[float | None]
    best_step: NotRequired[int]


class ResultValidation(Closed):
    every: int
    patience: int
    without_improvement: int | None


class TrainCost(RunCost):
    """The cost of this attempt, and of all attempts together. Dollar amounts are null if no price is known."""

    phases: Timings
    attempts: int
    total_seconds: float
    total_usd: float | None


class TrainPlan(Plan):
    """How the job is fitted to its machine. A job that stopped early has only some of the fields."""

    model_config = ConfigDict(extra="forbid")
    device: str | None  # type: ignore[assignment]
    dtype: str | None  # type: ignore[assignment]
    # Only for the trainer in AI_TOOLKIT_DIR.
    quantize: bool = False
    quantize_te: bool = False
    low_vram: bool = False
    layer_offloading: bool = False


class TrainProgressUpdate(Reply):
    job_name: str
    phase: PhaseName
    fraction: OverallFraction
    step: int
    steps_total: int
    stored_step: Annotated[int, doc("The step of the newest save whose LoRAs are in the store, or 0.")]
    unstored_seconds: Annotated[int, doc("How long the store has been failing to take the job's work.")]
    loss: float | None
    seconds_per_step: float | None
    eta_seconds: int | None
    usd: Annotated[float | None, doc("The cost of all attempts so far.")]
    tracking_url: str | None
    previews: Annotated[list[ResultPreview], doc("The newest previews that are in the store.")]


class TrainResult(Success):
    job_name: str
    model: str
    output_path: str
    store: str | None
    finished: Annotated[bool, doc("Whether training is complete. A job that reached a limit is a success too.")]
    stop_reason: Literal[Ending, "early_stop"]
    loras: Annotated[list[ResultLora], doc("The files to load. It is empty if nothing has been saved yet.")]
    last_loras: Annotated[list[ResultLora], doc("With validation, the last checkpoint's files.")]
    saves: Annotated[list[ResultSave], doc("The saves in the store, oldest first.")]
    recommended_step: int | None
    advice: Annotated[str | None, doc("One sentence on which save to use.")]
    validation: ResultValidation | None
    report: ResultFile | None
    samples: Annotated[list[ResultPreview], doc("The previews: at most the first 50 and the last 50.")]
    steps_done: int
    steps_total: int
    resumed_from_step: int
    replayed: Annotated[bool, doc("Whether the job had finished already, so that nothing was trained.")]
    loss: ResultLoss
    trainable_parameters: int | None
    peak_memory_bytes: int | None
    dataset: DatasetReport | None
    captions_path: str | None
    plan: TrainPlan
    timings: Timings
    cost: TrainCost
    pushed_to: NotRequired[Annotated[str, doc("The Hub repo, after save.push_to_hub.")]]
    tracking_url: str | None
    warnings: Warnings


class TrainPlanResult(Success):
    plan: TrainPlan
    quote: ResultQuote
    warnings: Warnings


class InspectResult(Success):
    dataset: DatasetReport


class CaptionProgressUpdate(Reply):
    phase: Literal["dataset", "weights", "installing", "captioning"]
    fraction: OverallFraction


class CaptionResult(Success):
    captions: Annotated[dict[str, str], doc("The captions, by the names of their images and clips.")]
    finished: bool
    stop_reason: Ending
    warnings: Warnings
