"""What a child process tells the worker: one JSON object a line, on a descriptor of its own."""

import contextlib
import os
import statistics
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from lorapod.core.errors import Code, JobError, Reason
from lorapod.formats.metrics import Evaluation, TrainingHistory
from lorapod.formats.plan import Plan

DESCRIPTOR_VARIABLE = "LORAPOD_EVENTS_FD"
PhaseName = Literal[
    "store", "dataset", "weights", "captioning", "restoring", "starting", "encoding", "loading", "compiling",
    "training", "evaluating", "previews", "saving", "uploading",
]  # fmt: skip


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True)


class Phase(_Event):
    event: Literal["phase"] = "phase"
    name: PhaseName


class Ready(_Event):
    """The model is loaded and the first step is next."""

    event: Literal["ready"] = "ready"
    trainable_parameters: int


class Resumed(_Event):
    """The step that the trainer goes on from; 0 in a fresh run."""

    event: Literal["resumed"] = "resumed"
    step: int


class Planned(_Event):
    """The plan that holds from now on."""

    event: Literal["planned"] = "planned"
    plan: Plan


class Step(_Event):
    event: Literal["step"] = "step"
    step: int
    loss: float  # the mean since the last such event
    seconds_per_step: float


class Evaluated(_Event):
    event: Literal["evaluated"] = "evaluated"
    evaluation: Evaluation


class Sample(_Event):
    event: Literal["sample"] = "sample"
    path: str
    step: int
    prompt: str


class Saved(_Event):
    event: Literal["saved"] = "saved"
    step: int
    final: bool
    first_loss: float | None = None
    last_loss: float | None = None
    picks: dict[str, int] = {}  # the step of each expert's lowest validation
    best_validation: float | None = None
    peak_memory_bytes: int | None = None
    seconds: float | None = None  # that it took, if a checkpoint was written

    @classmethod
    def of(cls, step: int, history: TrainingHistory, *, final: bool) -> "Saved":
        probes, best = history.of("probe"), history.best()
        return cls(
            step=step,
            final=final,
            first_loss=next((probe.loss for probe in probes if not probe.step), None),
            last_loss=next((probe.loss for probe in reversed(probes) if probe.step), None),
            picks={expert: evaluation.step for expert, evaluation in best.items()},
            best_validation=statistics.fmean(best[expert].losses[expert] for expert in best) if best else None,
        )


class Warned(_Event):
    """A warning for the result."""

    event: Literal["warning"] = "warning"
    message: str


class Tracked(_Event):
    """The run's page on Weights & Biases."""

    event: Literal["tracked"] = "tracked"
    url: str


class Found(_Event):
    """The answer of a helper process."""

    event: Literal["found"] = "found"
    paths: dict[str, str]


class Failed(_Event):
    event: Literal["failed"] = "failed"
    code: Code
    message: str
    reason: Reason | None = None

    @classmethod
    def of(cls, error: JobError) -> "Failed":
        return cls(code=error.code, message=str(error), reason=error.reason)

    def as_error(self) -> JobError:
        return JobError(self.code, self.message, self.reason)


Event = Phase | Planned | Resumed | Ready | Step | Evaluated | Sample | Saved | Warned | Tracked | Found | Failed
Emit = Callable[[Event], None]
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def parse_event(line: bytes) -> Event:
    """Raises ValueError for a line that is not an event."""
    return _EVENT.validate_json(line)


def emitter() -> Emit:
    """Sends events to the worker that started this process, if one did."""
    descriptor = os.environ.pop(DESCRIPTOR_VARIABLE, None)
    if descriptor is None:
        return lambda event: None
    os.set_inheritable(int(descriptor), False)
    pipe = os.fdopen(int(descriptor), "wb")

    def emit(event: Event) -> None:
        # File names that are not valid Unicode cannot be written as JSON.
        text = {k: v.encode(errors="replace").decode() for k, v in event if isinstance(v, str)}
        with contextlib.suppress(BrokenPipeError):
            pipe.write(event.model_copy(update=text).model_dump_json().encode() + b"\n")
            pipe.flush()

    return emit
