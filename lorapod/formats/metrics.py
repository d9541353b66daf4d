"""A job's losses and scores, the decisions that depend on it, and the `metrics.jsonl` file that stores it."""

import contextlib
import json
import statistics
import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lorapod.config.checks import validation_every
from lorapod.config.schema import ProcessConfig
from lorapod.formats.scores import Scores, are_current, best_of, has_levelled_off, is_memorising, recommended_step

FORMAT = 2  # it added the scores
# These are for each expert. A pass without gradients takes under half a step, so the probe adds about 1%.
PROBE_PASSES = 4
PROBE_EVERY = 150  # steps
VALIDATION_PASSES = 12  # at least
EvaluationKind = Literal["probe", "validation"]
Curve = list[tuple[int, float]]  # (step, value) points


class Evaluation(BaseModel):
    """A loss that is measured on fixed items, noise and noise levels.

    A probe uses items that are trained on. A validation uses items that are held out.
    """

    model_config = ConfigDict(frozen=True)
    kind: EvaluationKind
    step: int
    losses: dict[str, float] = Field(min_length=1)  # by expert's name, which is "" in a model that has only one

    @property
    def loss(self) -> float:
        """The mean over the experts."""
        return statistics.fmean(self.losses.values())

    def metrics(self) -> dict[str, float]:
        """Return the mean loss and each named expert's loss, under their names in `metrics.jsonl`."""
        name = f"{self.kind}_loss"
        expert_losses = {f"{name}_{expert}": loss for expert, loss in self.losses.items() if expert}
        return {name: self.loss, **expert_losses}


class ScoreBasis(BaseModel):
    """What the scores were measured with. Scores of other prompts or of another encoder cannot be compared."""

    digest: str
    since_step: int


class TrainingHistory(BaseModel):
    """All losses and scores of a job so far. Each checkpoint stores them, so a resumed job continues its curves."""

    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # the job's id in trackers such as W&B
    losses: list[float] = Field(default=[], exclude=True)  # one for each step; a checkpoint holds them as a tensor
    evaluations: list[Evaluation] = []
    scores: list[Scores] = []
    score_basis: ScoreBasis | None = None
    _validations_since_best: int = 0  # cached, because every step needs it

    def model_post_init(self, context: object) -> None:
        self._count_validations_since_best()

    @property
    def validations_since_best(self) -> int:
        """How many validations in a row have improved no expert."""
        return self._validations_since_best

    def add(self, evaluation: Evaluation) -> None:
        self.evaluations.append(evaluation)
        self._count_validations_since_best()

    def evaluations_of(self, kind: EvaluationKind) -> list[Evaluation]:
        """Return the evaluations of one kind, oldest first."""
        return [evaluation for evaluation in self.evaluations if evaluation.kind == kind]

    def best_steps(self, step: int, *, is_last: bool) -> dict[str, int]:
        """Return the step of each expert's best checkpoint, in a save at `step`. Without validation there is none.

        Previews show all experts together, so they share one step. Until a run's last save, it is that of the best
        scored save. Once a save is no longer named here its files may be deleted, so the step must never go back.
        """
        validations = self.evaluations_of("validation")
        if not validations:
            return {}
        best = best_of(self.scores)
        best_step = recommended_step(self.scores, step) if is_last or best is None else best.step
        return dict.fromkeys(validations[0].losses, best_step)

    def lowest_by_expert(self) -> dict[str, Evaluation]:
        """Return each expert's validation with the lowest loss. Step 0 does not count, as nothing is trained yet."""
        trained = [evaluation for evaluation in self.evaluations_of("validation") if evaluation.step]
        if not trained:
            return {}
        experts = trained[0].losses
        return {expert: min(trained, key=lambda evaluation: evaluation.losses[expert]) for expert in experts}

    def unimproved_experts(self) -> list[str]:
        """Return the experts whose best validation loss is no lower than their first."""
        validations = self.evaluations_of("validation")
        return [
            expert
            for expert, best in self.lowest_by_expert().items()
            if best.losses[expert] >= validations[0].losses[expert]
        ]

    def due_evaluations(self, step: int, process: ProcessConfig, experts: int) -> list[EvaluationKind]:
        """Return the kinds of evaluation that are still to be run at this step.

        Each kind is run for step 0, then at its interval, and at the last step.
        """
        if step and not self.evaluations:  # the probe for step 0 was postponed
            return ["probe"]
        intervals: dict[EvaluationKind, int] = {}
        if process.validation:
            intervals["validation"] = validation_every(process, experts)
        intervals["probe"] = PROBE_EVERY * experts
        is_last = self._is_last_step(step, process)
        done = {evaluation.kind for evaluation in self.evaluations[-2:] if evaluation.step == step}
        return [kind for kind, interval in intervals.items() if kind not in done and (is_last or step % interval == 0)]

    def has_stalled(self, step: int, process: ProcessConfig) -> bool:
        """Return whether training should stop early, at this step.

        `patience` validations in a row must have improved no expert, and the LoRA must be memorising. A job with scores
        also waits until its likeness has levelled off, and ends on a previewed step. That step's own scores do not
        count, because they come after its save, which must know whether it is the final one.
        """
        if not (process.validation and 0 < process.validation.patience <= self._validations_since_best):
            return False
        if not self.is_memorising(step):
            return False
        earlier = [scores for scores in self.scores if scores.step < step]
        every = process.sample.sample_every
        if every and are_current(earlier, step):
            return step % every == 0 and has_levelled_off(earlier)
        awaits_first_scores = self.score_basis is not None and step <= self.score_basis.since_step + every
        return not awaits_first_scores

    def is_memorising(self, step: int) -> bool:
        """Return whether the validation losses up to this step show that the LoRA memorises its pictures."""
        return is_memorising([each.loss for each in self.evaluations_of("validation") if each.step <= step])

    def has_ended(self, step: int, process: ProcessConfig, experts: int) -> bool:
        """Return whether this is the last step and its evaluations are done."""
        return self._is_last_step(step, process) and not self.due_evaluations(step, process, experts)

    def dump_metrics(self) -> bytes:
        """Return the content of `metrics.jsonl`: a line for each step from 0. The first line also gives the format."""
        rows: list[dict[str, float]] = [{"format": FORMAT, "step": 0}]
        rows += [{"step": step, "loss": loss} for step, loss in enumerate(self.losses, 1)]
        for evaluation in self.evaluations:
            rows[evaluation.step] |= evaluation.metrics()
        for scores in self.scores:
            rows[scores.step] |= scores.metrics()
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()

    def _is_last_step(self, step: int, process: ProcessConfig) -> bool:
        return step >= process.train.steps or self.has_stalled(step, process)

    def _count_validations_since_best(self) -> None:
        last_improvement = max((evaluation.step for evaluation in self.lowest_by_expert().values()), default=0)
        self._validations_since_best = sum(
            evaluation.step > last_improvement for evaluation in self.evaluations_of("validation")
        )


def read_metrics(data: bytes) -> dict[str, Curve]:
    """Parse a `metrics.jsonl` into curves by metric name. Damaged lines are skipped."""
    curves: dict[str, Curve] = {}
    for line in data.splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            row = json.loads(line)
            for name in sorted(row.keys() - {"format", "step"}):
                point = (int(row["step"]), float(row[name]))
                curves.setdefault(name, []).append(point)
    return curves
