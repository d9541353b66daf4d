"""Measuring the loss on fixed examples, noise and noise levels. It uses none of training's random generators."""

import functools
import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorapod.config.schema import ProcessConfig
from lorapod.core.errors import JobError
from lorapod.formats import events, metrics
from lorapod.formats.metrics import Evaluation, EvaluationKind, TrainingHistory
from lorapod.models import Expert
from lorapod_trainer.batch import Batch
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.data.examples import Example
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


class Evaluator:
    """Measures the probe loss on trained examples, and the validation loss on held-out ones."""

    def __init__(
        self,
        process: ProcessConfig,
        examples: list[Example],
        batches: Batches,
        stepper: Stepper,
        group: ProcessGroup,
        *,
        history: TrainingHistory,
        reporter: Reporter,
    ) -> None:
        self._process = process
        self._batches = batches
        self._stepper = stepper
        self._group = group
        self._history = history
        self._reporter = reporter
        self._cases = _cases_of(examples)

    def due_evaluations(self) -> list[EvaluationKind]:
        """Return the kinds of evaluation that are due at the current step."""
        return self._history.due_evaluations(
            self._stepper.steps_done, self._process, len(self._stepper.denoiser.adapters)
        )

    def can_wait(self) -> bool:
        """Return whether the evaluation of step 0 can run later, so that it does not delay the first step.

        A new adapter has no effect, so its probe loss is the base model's, which can be measured at any time.
        """
        process = self._process
        return not (self._stepper.steps_done or process.validation or any(process.network.pretrained_lora_path))

    def evaluate(self, should_stop: Callable[[], bool]) -> None:
        """Run the evaluations that are due. One that is stopped stays due, so a resumed job runs it."""
        stepper = self._stepper
        while due := self.due_evaluations():  # a validation that ends the job makes a probe due
            kind = due[0]
            step = stepper.steps_done if self._history.evaluations else 0
            self._reporter.phase("evaluating")
            with torch.no_grad(), stepper.released_weights(), stepper.denoiser.without_dropout():
                evaluation = self._measure(kind, step, should_stop)
                if evaluation is None:
                    return
            self._history.add(evaluation)
            log.info("Step %d: %s loss %.4f", step, kind, evaluation.loss)
            self._reporter.emit(events.Evaluated(evaluation=evaluation))

    def _measure(self, kind: EvaluationKind, step: int, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Measure the loss of each trained expert, or return None if the job is stopped."""
        losses = {}
        for expert in self._stepper.denoiser.adapters:
            loss = self.mean_loss(self._cases[kind], expert, should_stop)
            if loss is None:
                return None
            if not math.isfinite(loss) and step == 0:
                raise JobError(
                    "diverged",
                    f"The loss is {loss} before any training. The base model may have NaN weights. Use other weights.",
                )
            if not math.isfinite(loss):
                raise JobError("diverged", f"The loss became {loss} at step {step}. Lower learning_rate.")
            losses[expert.name or ""] = loss
        return Evaluation(kind=kind, step=step, losses=losses)

    def mean_loss(self, cases: Sequence[Example], expert: Expert, should_stop: Callable[[], bool]) -> float | None:
        """Return the expert's mean loss on the cases, or None if the job is stopped.

        All processes make the same number of passes. A pass beyond the last case is a repeat with a weight of zero.
        """
        group = self._group
        passes = math.ceil(len(cases) / group.size)
        first_position = group.ranks.rank * passes
        is_late_step_zero = self._stepper.steps_done > 0 and not self._history.evaluations
        total = torch.zeros(1, device=group.device)
        for position in range(first_position, first_position + passes):
            if should_stop():
                return None
            number = position % len(cases)
            batch = self._batches.fixed(cases[number], expert, number, len(cases))
            if is_late_step_zero:
                batch = replace(batch, strength=0.0)
            weight = 1 if position < len(cases) else 0
            total += self._loss(batch) * weight
        group.average([total])
        return total.item() * group.size / len(cases)

    def _loss(self, batch: Batch) -> Tensor:
        if self._stepper.denoiser.plan.sharded:
            return self._stepper.loss(batch)
        return self._group.together("training", functools.partial(self._stepper.loss, batch))


def _cases_of(examples: list[Example]) -> dict[EvaluationKind, list[Example]]:
    """Return the examples for each kind of evaluation. They are repeated if there are too few."""
    concept_examples = [example for example in examples if not example.is_reg]
    trained = _one_for_each_file([example for example in concept_examples if not example.held_out])
    held_out = _one_for_each_file([example for example in concept_examples if example.held_out])
    if held_out:
        held_out *= math.ceil(metrics.VALIDATION_PASSES / len(held_out))
    return {"probe": (trained * metrics.PROBE_PASSES)[: metrics.PROBE_PASSES], "validation": held_out}


def _one_for_each_file(examples: list[Example]) -> list[Example]:
    """Return one example for each file, at any of its sizes and flips. No seed changes the choice or order."""
    shuffled = random.Random("fixed").sample(examples, len(examples))
    return list({example.target.path: example for example in shuffled}.values())
