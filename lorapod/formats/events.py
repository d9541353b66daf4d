"""The events that a child process sends to the worker: one JSON object a line, on a file descriptor of their own."""

import contextlib
import os
import statistics
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from lorapod.core.errors import ErrorCode, JobError, Reason
from lorapod.core.unicode import replace_invalid
from lorapod.formats.generation_events import Generated, Timed
from lorapod.formats.metrics import Evaluation, TrainingHistory
from lorapod.formats.plan import Plan
from lorapod.formats.scores import Scores, best_of

DESCRIPTOR_VARIABLE = "LORAPOD_EVENTS_FD"
_MAX_RECENT_SCORES = 500  # a line has a size limit, and the worker writes the scores again with each heartbeat
PhaseName = Literal[
    "store", "dataset", "weights", "installing", "captioning", "restoring", "starting", "encoding", "loading",
    "compiling", "training", "evaluating", "previews", "saving", "uploading", "generating",
]  # fmt: skip


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True)


class Phase(_Event):
    """The job has entered a new phase."""

    event: Literal["phase"] = "phase"
    name: PhaseName


class Ready(_Event):
    """The model is loaded and the first step is next."""

    event: Literal["ready"] = "ready"
    trainable_parameters: int


class Resumed(_Event):
    """The step that training resumes from. It is 0 in a fresh run."""

    event: Literal["resumed"] = "resumed"
    step: int


class Planned(_Event):
    """The plan that the trainer follows from this point on."""

    event: Literal["planned"] = "planned"
    plan: Plan


class Step(_Event):
    """Training has reached a step."""

    event: Literal["step"] = "step"
    step: int
    loss: float  # the mean since the previous Step event
    seconds_per_step: float


class Evaluated(_Event):
    """A probe loss or a validation loss has been measured."""

    event: Literal["evaluated"] = "evaluated"
    evaluation: Evaluation


class Sample(_Event):
    """A preview has been written."""

    event: Literal["sample"] = "sample"
    path: str
    step: int
    prompt: str


class Scored(_Event):
    """A round of previews has been scored, and `metrics.jsonl` holds its scores."""

    event: Literal["scored"] = "scored"
    scores: Scores
    recommended_step: int
    advice: str


class Saved(_Event):
    """The LoRA files of a step have been written."""

    event: Literal["saved"] = "saved"
    step: int
    final: bool
    first_loss: float | None = None  # the probe loss before training
    last_loss: float | None = None  # the latest probe loss
    best_steps: dict[str, int] = {}  # with validation: by expert's name, the step of the best checkpoint
    best_validation: float | None = None  # the mean of each expert's lowest validation loss
    validations_since_best: int = 0
    scores: list[Scores] = []  # of the rounds so far. Those of this step follow in a Scored event
    peak_memory_bytes: int | None = None
    seconds: float | None = None  # how long the save took, if it included a checkpoint

    @classmethod
    def of(cls, step: int, history: TrainingHistory, *, final: bool, is_last: bool = True) -> "Saved":
        """Build the event for a save at `step`, from `history`. `is_last` says that no save follows in this run."""
        probes = history.evaluations_of("probe")
        lowest = history.lowest_by_expert()
        best_losses = [evaluation.losses[expert] for expert, evaluation in lowest.items()]
        return cls(
            step=step,
            final=final,
            first_loss=next((probe.loss for probe in probes if probe.step == 0), None),
            last_loss=next((probe.loss for probe in reversed(probes) if probe.step != 0), None),
            best_steps=history.best_steps(step, is_last=is_last),
            best_validation=statistics.fmean(best_losses) if best_losses else None,
            validations_since_best=history.validations_since_best,
            scores=_scores_to_send(history.scores),
        )


def _scores_to_send(rounds: list[Scores]) -> list[Scores]:
    """Return the rounds that decide the recommendation: the first, the best and the recent ones."""
    best = best_of(rounds)
    old = [scores for scores in rounds[:-_MAX_RECENT_SCORES] if scores is rounds[0] or scores is best]
    return old + rounds[-_MAX_RECENT_SCORES:]


class Warned(_Event):
    """A warning for the result."""

    event: Literal["warning"] = "warning"
    message: str


class Tracked(_Event):
    """The run's page on Weights & Biases."""

    event: Literal["tracked"] = "tracked"
    url: str


class Working(_Event):
    """The process has finished some piece of its work, and so has not stalled. Only its supervisor sees this."""

    event: Literal["working"] = "working"


class TaskDone(_Event):
    """The function that `run_task` started has returned."""

    event: Literal["done"] = "done"
    result: str  # as JSON


class Failed(_Event):
    """The process has failed with a JobError."""

    event: Literal["failed"] = "failed"
    code: ErrorCode
    message: str
    reason: Reason | None = None

    @classmethod
    def of(cls, error: JobError) -> "Failed":
        return cls(code=error.code, message=str(error), reason=error.reason)

    def as_error(self) -> JobError:
        return JobError(self.code, self.message, self.reason)


Event = (
    Phase | Planned | Resumed | Ready | Step | Evaluated | Sample | Scored | Saved
    | Warned | Tracked | Working | TaskDone | Failed | Generated | Timed
)  # fmt: skip
Emit = Callable[[Event], None]
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def parse_event(line: bytes) -> Event:
    """Parse one line of JSON. Raise ValueError if it is not an event."""
    return _EVENT.validate_json(line)


def open_emitter() -> Emit:
    """Return a function that sends events to the worker. It does nothing if no worker started this process."""
    descriptor = os.environ.pop(DESCRIPTOR_VARIABLE, None)
    if descriptor is None:
        return lambda event: None
    os.set_inheritable(int(descriptor), False)
    pipe = os.fdopen(int(descriptor), "wb")

    def emit(event: Event) -> None:
        # A message may quote a path that is not UTF-8, which cannot be written as JSON.
        texts = {name: replace_invalid(value) for name, value in event if isinstance(value, str)}
        line = event.model_copy(update=texts).model_dump_json() + "\n"
        with contextlib.suppress(BrokenPipeError):
            pipe.write(line.encode())
            pipe.flush()

    return emit
