"""Whether a job's previews are scored, and by which image encoder."""

from collections.abc import Sequence

from lorapod.config.samples import PreviewRequest
from lorapod.config.schema import ProcessConfig
from lorapod.core.settings import Settings

_MAX_DRIFT_PREVIEWS = 2  # each is generated once more, by the base model


def score_model(settings: Settings, process: ProcessConfig) -> str | None:
    """Return the image encoder's repo or folder, or None if scoring is turned off."""
    sample = process.sample
    if not (sample.score and settings.uses_builtin_trainer):
        return None
    return sample.score_model or settings.score_model


def no_scores_warning(cause: object) -> str:
    """Say that the job does without scores, because its image encoder cannot be had."""
    return f"The previews are not scored, so no earlier save is recommended. Training is not affected. {cause}"


def _can_score(preview: PreviewRequest) -> bool:
    """Tell whether a preview says something about the LoRA that one picture can show.

    An edit resembles its control image whatever the LoRA has learned, and one frame says nothing about motion.
    """
    return preview.frames == 1 and not preview.controls and preview.strength > 0


def likeness_indexes(previews: Sequence[PreviewRequest]) -> list[int]:
    """Return the positions of the previews that are scored for likeness and copying."""
    return [index for index, preview in enumerate(previews) if preview.shows_subject and _can_score(preview)]


def drift_indexes(previews: Sequence[PreviewRequest]) -> list[int]:
    """Return the positions of the previews that are scored for drift."""
    indexes = [index for index, preview in enumerate(previews) if not preview.shows_subject and _can_score(preview)]
    return indexes[:_MAX_DRIFT_PREVIEWS]
