"""Applying a job's scores to the saves that its store holds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lorapod.formats.records import Save, StoredSave
from lorapod.formats.scores import Scores, advice, recommended_step

_DIGITS = 3


@dataclass(frozen=True)
class Recommendation:
    """The save to use, and one sentence about it. Both are None in a job without scores."""

    step: int | None = None
    advice: str | None = None

    def fields(self) -> dict[str, Any]:
        """Return both under their names in a result."""
        return {"recommended_step": self.step, "advice": self.advice}


def recommend(rounds: Sequence[Scores], stored_steps: Collection[int], last_step: int) -> Recommendation:
    """Recommend one of the stored saves, in a job whose newest save is at `last_step`."""
    rounds = _up_to(rounds, last_step)
    if recommended_step(rounds, last_step) not in stored_steps:  # it was deleted, so the others are compared
        rounds = [scores for scores in rounds if scores.step == 0 or scores.step in stored_steps]
    step = recommended_step(rounds, last_step)
    sentence = advice(rounds, last_step)
    if sentence and step in stored_steps:
        return Recommendation(step, sentence)
    return Recommendation()


def with_current_choice(save: StoredSave, rounds: Sequence[Scores]) -> StoredSave:
    """Make a save its own best checkpoint, if the scores have no reason against it.

    With validation, a save is written before its previews are scored, and so names an earlier one as the best. The
    trainer corrects that when it ends, which a running or a killed one has not done.
    """
    rounds = _up_to(rounds, save.step)
    has_scored_pick = bool(rounds) and any((lora.step or 0) <= rounds[-1].step for lora in save.picks)
    if has_scored_pick and recommended_step(rounds, save.step) == save.step:
        return save.model_copy(update={"picks": save.loras})
    return save


def with_scores(saves: Sequence[Save], rounds: Sequence[Scores]) -> list[Save]:
    """Give each save the scores of its step's previews, if it has any."""
    by_step = {
        scores.step: {name: round(value, _DIGITS) for name, value in scores.metrics().items()} for scores in rounds
    }
    return [save.model_copy(update=by_step.get(save.step)) for save in saves]


def _up_to(rounds: Sequence[Scores], step: int) -> list[Scores]:
    return [scores for scores in rounds if scores.step <= step]
