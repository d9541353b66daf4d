"""Likeness, copying and drift, from the encoder's features."""

import statistics
from collections.abc import Sequence

from lorapod.formats.scores import Scores
from lorapod_trainer.scoring.encoder import Features

_DIGITS = 4  # later digits differ between CPUs


def likeness(picture: Features, references: Sequence[Features]) -> float:
    """Return how well the picture shows what the references show in their foregrounds."""
    return statistics.fmean(_coverage(reference, picture) for reference in references)


def copying(picture: Features, references: Sequence[Features]) -> float:
    """Return how alike the picture and its nearest reference are as a whole, with pose and background."""
    return max(float(picture.whole @ reference.whole) for reference in references)


def drift(before: Features, after: Features) -> float:
    """Return how much of either picture's foreground is missing from the other."""
    return max(0, 1 - (_coverage(before, after) + _coverage(after, before)) / 2)


def score_round(
    step: int,
    references: Sequence[Features],
    of_subject: Sequence[Features],
    of_others: Sequence[tuple[Features, Features]],
) -> Scores:
    """Score one round of previews. `of_others` pairs the base model's picture with the LoRA's, for the same prompt."""
    drifts = [drift(before, after) for before, after in of_others]
    return Scores(
        step=step,
        likeness=round(statistics.fmean(likeness(picture, references) for picture in of_subject), _DIGITS),
        copying=round(max(copying(picture, references) for picture in of_subject), _DIGITS),
        drift=round(statistics.fmean(drifts), _DIGITS) if drifts else None,
    )


def _coverage(wanted: Features, picture: Features) -> float:
    """Match each patch of `wanted` with the picture's most similar one, anywhere. The foreground counts most."""
    similarities = wanted.patches @ picture.patches.T  # (wanted's patches, the picture's patches)
    return float(similarities.amax(dim=1) @ wanted.foreground)
