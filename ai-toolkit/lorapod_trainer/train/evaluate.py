"""The loss on fixed items, noise and noise levels. It draws from no generator of training's."""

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
from lorapod.formats.metrics import Evaluation, Kind, TrainingHistory
from lorapod.models import Expert
from lorapod_trainer.batch import Batch
from lorapod_trainer.data.batches import Batches
from lorapod_trainer.data.examples import Example
from lorapod_trainer.runtime.distributed import ProcessGroup
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train.best_weights import BestWeights
from lorapod_trainer.train.step import Stepper

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(
        self,
        process: ProcessConfig,
        examples: list[Example],
        batches: Batches,
        stepper: Stepper,
        group: ProcessGroup,
        *,
        history: TrainingHistory,
        picks: BestWeights,
        reporter: Reporter,
    ) -> None:
        self._process, self._batches, self._stepper, self._group = process, batches, stepper, group
        self._history, self._picks, self._reporter = history, picks, reporter
        own = [example for example in examples if not example.is_reg]
        trained = _one_for_each_file([example for example in own if not example.held_out])
        held_out = _one_for_each_file([example for example in own if example.held_out])
        self._cases: dict[Kind, list[Example]] = {
            "probe": (trained * metrics.PROBE_PASSES)[: metrics.PROBE_PASSES],
            "validation": held_out and held_out * math.ceil(metrics.VALIDATION_PASSES / len(held_out)),
        }

    def due(self) -> list[Kind]:
        return self._history.due(self._stepper.steps_done, self._process, len(self._stepper.denoiser.loras))

    def can_wait(self) -> bool:
        """A new LoRA adds nothing, so its probe is the base model's, which need not hold up the first step."""
        process = self._process
        return not (self._stepper.steps_done or process.validation or any(process.network.pretrained_lora_path))

    def evaluate(self, stopping: Callable[[], bool]) -> None:
        """What a stop cuts short stays due, so a resumed job takes it up."""
        stepper = self._stepper
        while due := self.due():  # a validation that ends the job makes a probe due
            kind, step = due[0], stepper.steps_done if self._history.evaluations else 0
            self._reporter.phase("evaluating")
            with torch.no_grad(), stepper.released_weights(), stepper.denoiser.without_dropout():
                losses = {}
                for expert in stepper.denoiser.loras:
                    if (loss := self._mean_loss(self._cases[kind], expert, stopping)) is None:
                        return
                    if not math.isfinite(loss):
                        raise JobError("diverged", f"The loss became {loss} at step {step}: lower learning_rate.")
                    losses[expert.name or ""] = loss
                self._history.add(evaluation := Evaluation(kind=kind, step=step, losses=losses))
                self._picks.keep([name for name, best in self._history.best().items() if best is evaluation])
            log.info("Step %d: %s loss %.4f", step, kind, evaluation.loss)
            self._reporter.emit(events.Evaluated(evaluation=evaluation))

    def _mean_loss(self, cases: Sequence[Example], expert: Expert, stopping: Callable[[], bool]) -> float | None:
        """Each process takes as many cases. Those past the end are repeats that weigh nothing."""
        group, passes = self._group, math.ceil(len(cases) / self._group.size)
        total = torch.zeros(1, device=group.device)
        is_late = self._stepper.steps_done and not self._history.evaluations  # for step 0
        for place in range(group.ranks.rank * passes, (group.ranks.rank + 1) * passes):
            if stopping():
                return None
            number = place % len(cases)
            batch = self._batches.fixed(cases[number], expert, number, len(cases))
            total += self._loss(replace(batch, strength=0.0) if is_late else batch) * (place < len(cases))
        group.average([total])
        return total.item() * group.size / len(cases)

    def _loss(self, batch: Batch) -> Tensor:
        work = functools.partial(self._stepper.loss, batch)
        return work() if self._stepper.denoiser.plan.sharded else self._group.together("training", work)


def _one_for_each_file(examples: list[Example]) -> list[Example]:
    """Of its sizes and flips any one, in an order that no seed changes."""
    shuffled = random.Random("fixed").sample(examples, len(examples))
    return list({example.target.path: example for example in shuffled}.values())
