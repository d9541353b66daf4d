"""A job's losses over its steps, what follows from them, and `metrics.jsonl`."""

import contextlib
import json
import statistics
import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lorapod.config.checks import validation_every
from lorapod.config.schema import ProcessConfig

FORMAT = 1
# For each expert. A pass without gradients takes under half of a step, so the probe adds about 1%.
PROBE_PASSES, PROBE_EVERY = 4, 150
VALIDATION_PASSES = 12  # at least
Kind = Literal["probe", "validation"]
Curve = list[tuple[int, float]]  # steps and values


class Evaluation(BaseModel):
    """A loss on fixed items, noise and noise levels. A probe's items are trained on, a validation's are held out."""

    model_config = ConfigDict(frozen=True)
    kind: Kind
    step: int
    losses: dict[str, float] = Field(min_length=1)  # by expert's name, which is "" in a model that has only one

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses.values())

    def metrics(self) -> dict[str, float]:
        name = f"{self.kind}_loss"
        return {name: self.loss} | {f"{name}_{expert}": loss for expert, loss in self.losses.items() if expert}


class TrainingHistory(BaseModel):
    """Goes from checkpoint to checkpoint, so that a resumed job continues its curves."""

    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # by which trackers know the job
    losses: list[float] = Field(default=[], exclude=True)  # one for each step; a checkpoint holds them as a tensor
    evaluations: list[Evaluation] = []
    _since_best: int = 0  # counted once, as every step asks

    def of(self, kind: Kind) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.kind == kind]

    def best(self) -> dict[str, Evaluation]:
        """Each expert's lowest validation. The base model's, at step 0, is no LoRA to hand out."""
        trained = [evaluation for evaluation in self.of("validation") if evaluation.step]
        experts = trained[0].losses if trained else {}
        return {expert: min(trained, key=lambda evaluation: evaluation.losses[expert]) for expert in experts}

    def unimproved(self) -> list[str]:
        """The experts whose best is no better than where they started."""
        start = self.of("validation")[:1]
        return [name for name, best in self.best().items() if best.losses[name] >= start[0].losses[name]]

    def due(self, step: int, process: ProcessConfig, experts: int) -> list[Kind]:
        """Those that this step still lacks. Each is taken for step 0, periodically, and at the end."""
        if step and not self.evaluations:  # that of step 0 has waited
            return ["probe"]
        is_last = step >= process.train.steps or self.has_stalled(process)
        every: dict[Kind, int] = {"validation": validation_every(process, experts)} if process.validation else {}
        every["probe"] = PROBE_EVERY * experts
        done = {evaluation.kind for evaluation in self.evaluations[-2:] if evaluation.step == step}
        return [kind for kind in every if kind not in done and (is_last or step % every[kind] == 0)]

    def has_stalled(self, process: ProcessConfig) -> bool:
        """Whether `patience` validations in a row have improved no expert."""
        return bool(process.validation and 0 < process.validation.patience <= self._since_best)

    def has_ended(self, step: int, process: ProcessConfig, experts: int) -> bool:
        return (step >= process.train.steps or self.has_stalled(process)) and not self.due(step, process, experts)

    def add(self, evaluation: Evaluation) -> None:
        self.evaluations.append(evaluation)
        self.model_post_init(None)

    def model_post_init(self, context: object) -> None:
        newest = max((evaluation.step for evaluation in self.best().values()), default=0)
        self._since_best = sum(evaluation.step > newest for evaluation in self.of("validation"))

    def dump_metrics(self) -> bytes:
        """A line for each step from 0 on. The first names the format."""
        rows: list[dict[str, float]] = [{"format": FORMAT, "step": 0}]
        rows += [{"step": step, "loss": loss} for step, loss in enumerate(self.losses, 1)]
        for evaluation in self.evaluations:
            rows[evaluation.step] |= evaluation.metrics()
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def read_metrics(data: bytes) -> dict[str, Curve]:
    """The curves of a `metrics.jsonl`, by name. Damaged lines are passed over."""
    curves: dict[str, Curve] = {}
    for line in data.splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            row = json.loads(line)
            for name in sorted(row.keys() - {"format", "step"}):
                point = (int(row["step"]), float(row[name]))
                curves.setdefault(name, []).append(point)
    return curves
