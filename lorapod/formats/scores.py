"""The scores of a job's previews, the save that they recommend, and the advice that they give.

Everything here can be computed from `metrics.jsonl`, with `scores_in(read_metrics(data))`. The limits come from
`python -m benchmarks.likeness`. A round has few previews, so its scores are noisy, and the last save is recommended
unless there is a clear reason against it.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from pydantic import BaseModel, ConfigDict

MAX_REFERENCES = 24  # the training pictures that a preview is compared with
COPY = 0.93  # from this `copying` on, a preview is nearly a training picture
_LEARNED = 0.1  # a smaller rise in likeness does not show that the score can see this subject
_CLEARLY_LESS_ALIKE = 0.08  # chance alone lowers a round's likeness by almost this much
_STILL_RISING = 0.01  # in likeness, over `_RECENT_ROUNDS`
_RECENT_ROUNDS = 2
# A memorising LoRA's likeness is on a plateau once this many rounds have added less than this.
_PLATEAU_ROUNDS = 3
_PLATEAU_RISE = 0.02
_MORE_DRIFT = 0.1
HIGH_DRIFT = 0.3  # from this `drift` on, other previews show something else


class Scores(BaseModel):
    """The scores of one round of previews. Each runs from about 0 to 1."""

    model_config = ConfigDict(frozen=True)
    step: int
    likeness: float
    copying: float
    drift: float | None = None  # None if every preview asks for the subject
    is_memorising: bool = False  # by the validation losses up to this step

    def metrics(self) -> dict[str, float]:
        """Return the scores under their names in `metrics.jsonl`."""
        return self.model_dump(include={"likeness", "copying", "drift"}, exclude_none=True)


def scores_in(curves: Mapping[str, Sequence[tuple[int, float]]]) -> list[Scores]:
    """Return the scores among the curves of a `metrics.jsonl`, oldest first."""
    likeness, copying, drift, losses = (
        {step: value for step, value in sorted(curves.get(name, [])) if math.isfinite(value)}
        for name in ("likeness", "copying", "drift", "validation_loss")
    )
    return [
        Scores(
            step=step,
            likeness=likeness[step],
            copying=copying[step],
            drift=drift.get(step),
            is_memorising=is_memorising([loss for loss_step, loss in losses.items() if loss_step <= step]),
        )
        for step in likeness
        if step in copying
    ]


def is_memorising(validation_losses: Sequence[float]) -> bool:
    """Tell whether the validation loss is as high again as it was before training.

    A loss that has only begun to rise is no warning, because the likeness improves for long after that.
    """
    return len(validation_losses) > 1 and validation_losses[-1] >= validation_losses[0]


def best_of(rounds: Sequence[Scores]) -> Scores | None:
    """Return the best scored save, or None if there is none. Step 0 is no save.

    Each save is compared only with the best one before it, so the trainer has to keep just that one's weights.
    """
    best = None
    for later in rounds:
        if later.step and (best is None or _fault(best, later, first=rounds[0]) is None):
            best = later
    return best


def recommended_step(rounds: Sequence[Scores], last_step: int) -> int:
    """Return the step of the save to use, in a job whose newest save is at `last_step`."""
    earlier = _better_earlier_save(rounds, last_step)
    return earlier.step if earlier else last_step


def are_current(rounds: Sequence[Scores], step: int) -> bool:
    """Tell whether the scores reach up to this step. They do not if a job has lost its encoder or its previews."""
    steps = [0, *(scores.step for scores in rounds if scores.step)]
    intervals = [later - earlier for earlier, later in itertools.pairwise(steps)]
    return bool(intervals) and step - steps[-1] <= max(intervals)


def has_levelled_off(rounds: Sequence[Scores]) -> bool:
    """Tell whether the latest rounds have added next to nothing to the likeness."""
    likenesses = [scores.likeness for scores in rounds if scores.step]
    before = likenesses[:-_RECENT_ROUNDS]
    return bool(before) and max(likenesses[-_RECENT_ROUNDS:]) < max(before) + _STILL_RISING


def advice(rounds: Sequence[Scores], last_step: int) -> str:
    """Return one sentence on which save to use, for a job that is running or finished. It is empty without scores."""
    if best_of(rounds) is None:
        return ""
    latest = rounds[-1]
    earlier = _better_earlier_save(rounds, last_step)
    if earlier:
        fault = _fault(earlier, latest, first=rounds[0])
        return f"Use the save of step {earlier.step}, because the later ones {fault}."
    if not are_current(rounds, last_step):
        return f"Nothing was scored after step {latest.step}, so compare the previews yourself."
    if latest.copying >= COPY:
        return "A preview nearly copies a training picture, so try an earlier save, or train on more varied pictures."
    if latest.is_memorising:
        return "Use the latest save, and train no further, because the LoRA has begun to memorise your pictures."
    if rounds[0].step == 0 and latest.likeness < rounds[0].likeness + _LEARNED:
        return (
            "Compare the previews yourself, and train longer if they are weak: the likeness score has hardly risen, "
            "but it cannot see every subject."
        )
    if not has_levelled_off(rounds):
        return "Use the latest save: the likeness is still rising, so more steps may improve it."
    if (latest.drift or 0) >= HIGH_DRIFT:
        return "Use the latest save, and lower its strength if it changes pictures that do not ask for your subject."
    return "Use the latest save: the likeness has levelled off, so more steps would add little."


def _better_earlier_save(rounds: Sequence[Scores], last_step: int) -> Scores | None:
    best = best_of(rounds)
    if best is None or best is rounds[-1] or not are_current(rounds, last_step):
        return None
    # A memorising LoRA often still improves, and a round or two cannot tell a plateau from a slow rise.
    is_on_plateau = sum(scores.step > best.step for scores in rounds) >= _PLATEAU_ROUNDS
    latest = rounds[-1] if is_on_plateau else rounds[-1].model_copy(update={"is_memorising": False})
    return best if _fault(best, latest, first=rounds[0]) else None


def _fault(earlier: Scores, later: Scores, *, first: Scores) -> str | None:
    """Say what makes the later save worse, as the end of a sentence. Return None if nothing clearly does."""
    has_learned = earlier.likeness >= first.likeness + _LEARNED
    if not has_learned or later.likeness >= earlier.likeness + _PLATEAU_RISE:
        return None
    if later.likeness <= earlier.likeness - _CLEARLY_LESS_ALIKE:
        return "look less like your subject"
    if later.is_memorising or later.copying >= COPY:
        return "memorise your pictures and add next to no likeness"
    if later.likeness > earlier.likeness:
        return None
    if later.drift is not None and earlier.drift is not None and later.drift >= earlier.drift + _MORE_DRIFT:
        return "change other pictures more and add no likeness"
    return None
