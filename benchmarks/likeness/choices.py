"""Comparing the save that each method chooses with the judge's verdicts."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.learning import Finding
from benchmarks.likeness import replay
from benchmarks.likeness.runs import DEFAULT_PREVIEWS, RUNS, TOO_MANY_STEPS, Half, Recording, Run, recording_of
from lorapod.formats.scores import recommended_step

_TOLERANCE = 0.05
_MIN_SHARE_NEAR_BEST = 5 / 6
_WITHOUT_VALIDATION = "Recommended, without validation"
_WITH_VALIDATION = "Chosen, with validation"


@dataclass(frozen=True)
class Choice:
    run: Run
    recording: Recording
    step: int
    stopped_at: int

    def concept_gain(self, other_step: int) -> float:
        return self.recording.verdicts[self.step].concept - self.recording.verdicts[other_step].concept

    def known_gain(self, other_step: int) -> float:
        return self.recording.verdicts[self.step].known - self.recording.verdicts[other_step].known

    @property
    def best_step(self) -> int:
        verdicts = self.recording.verdicts
        return max(verdicts, key=lambda step: verdicts[step].concept)


def findings(half: Half, cache: Path, encode: replay.Encode) -> Iterator[Finding]:
    """Yield each run's choices, and then the three targets for each method. Only a default job's can be missed."""
    by_method = defaultdict(list)
    for run in RUNS[half]:
        recording = recording_of(run, cache)
        verdicts = recording.verdicts
        yield f"{run}: concept {' '.join(f'{verdict.concept:.2f}' for verdict in verdicts.values())}", True
        for method, (step, stopped_at) in _choices(run, recording, encode).items():
            by_method[method].append(Choice(run, recording, step, stopped_at))
            verdict = verdicts[step]
            text = f"step {step} of {stopped_at}, concept {verdict.concept:.2f}, known {verdict.known:.2f}"
            yield f"  {method}: {text}", True
    for method, choices in by_method.items():
        yield method, True
        for text, is_met in _targets(choices):
            yield f"  {text}", is_met or method not in (_WITHOUT_VALIDATION, _WITH_VALIDATION)


def _choices(run: Run, recording: Recording, encode: replay.Encode) -> dict[str, tuple[int, int]]:
    """Return the step that each method chooses, and the step at which its job ends."""
    default = replay.scores_of(recording, encode, list(range(DEFAULT_PREVIEWS)))
    count = len(recording.process.sample.items)
    richer = replay.scores_of(recording, encode, [index for index in range(count) if index != DEFAULT_PREVIEWS - 1])
    losses = {step: loss for step, loss in replay.validation_losses(recording).items() if step}
    lowest_step = min(losses, key=lambda step: losses[step])
    return {
        _WITHOUT_VALIDATION: (recommended_step(default, run.steps), run.steps),
        _WITH_VALIDATION: replay.with_validation(recording, default),
        "Six prompts, without validation": (recommended_step(richer, run.steps), run.steps),
        "Six prompts, with validation": replay.with_validation(recording, richer),
        "Validation without scores": replay.with_validation(recording, []),
        "The lowest validation loss": (replay.next_save(recording, lowest_step), run.steps),
        "The highest likeness": (max(default[1:], key=lambda scores: scores.likeness).step, run.steps),
        "The last save": (run.steps, run.steps),
    }


def _targets(choices: list[Choice]) -> Iterator[Finding]:
    """Compare with the run's true last step. In brackets is the same for the step at which the job stopped."""
    worst = min(choice.concept_gain(choice.run.steps) for choice in choices)
    worst_at_stop = min(choice.concept_gain(choice.stopped_at) for choice in choices)
    text = f"Concept against the last save, at worst: {worst:+.3f} ({worst_at_stop:+.3f})"
    yield text, min(worst, worst_at_stop) >= -_TOLERANCE

    near_best = sum(choice.concept_gain(choice.best_step) >= -_TOLERANCE for choice in choices)
    text = f"Within {_TOLERANCE} of the best save: {near_best} of {len(choices)}"
    yield text, near_best / len(choices) >= _MIN_SHARE_NEAR_BEST

    long_runs = [choice for choice in choices if choice.run.steps == TOO_MANY_STEPS]
    gain = statistics.fmean(choice.known_gain(choice.run.steps) for choice in long_runs)
    gain_at_stop = statistics.fmean(choice.known_gain(choice.stopped_at) for choice in long_runs)
    yield f"Known prompts against the last save, in over-long runs: {gain:+.3f} ({gain_at_stop:+.3f})", gain > 0
