"""A job's losses over its steps, what follows from them, and `metrics.jsonl`."""

import contextlib
import json
import statistics
import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1
Kind = Literal["probe", "validation"]
Curve = list[tuple[int, float]]  # steps and values


class Evaluation(BaseModel):
    """A loss on fixed items, noise and noise levels. A probe's items are trained on, a validation's are held out."""

    model_config = ConfigDict(frozen=True)
    kind: Kind
    step: int
    losses: dict[str, float]  # by expert's name, which is "" in a model that has only one

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses.values())

    def metrics(self) -> dict[str, float]:
        name = f"{self.kind}_loss"
        return {name: self.loss} | {f"{name}_{expert}": loss for expert, loss in self.losses.items() if expert}


class History(BaseModel):
    """Goes from checkpoint to checkpoint, so that a resumed job continues its curves."""

    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # by which trackers know the job
    losses: list[float] = Field(default=[], exclude=True)  # one for each step; a checkpoint holds them as a tensor
    evaluations: list[Evaluation] = []

    def of(self, kind: Kind) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.kind == kind]

    def best(self) -> dict[str, Evaluation]:
        """Each expert's lowest validation. The base model's, at step 0, is no LoRA to hand out."""
        trained = [evaluation for evaluation in self.of("validation") if evaluation.step]
        experts = trained[0].losses if trained else {}
        return {expert: min(trained, key=lambda evaluation: evaluation.losses[expert]) for expert in experts}

    def since_best(self) -> int:
        """How many validations in a row have improved no expert."""
        newest = max((evaluation.step for evaluation in self.best().values()), default=0)
        return sum(evaluation.step > newest for evaluation in self.of("validation"))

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
