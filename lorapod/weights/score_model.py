"""The image encoder that scores previews. A job that cannot have it does without scores."""

import asyncio
import logging
from collections.abc import Sequence

from lorapod.config.samples import previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.config.scoring import likeness_indexes, score_model
from lorapod.core.allowed_paths import require_allowed_paths
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.data.items import ScannedDataset, is_scorable
from lorapod.models import Model
from lorapod.weights.download_task import ScoreModelTask, provide_weights

log = logging.getLogger(__name__)


def needed_score_model(
    settings: Settings, model: Model, process: ProcessConfig, datasets: Sequence[ScannedDataset]
) -> str | None:
    """Return the image encoder's repo or folder, or None if this job has nothing to score."""
    if is_scorable(datasets) and likeness_indexes(previews_of(model, process)):
        return score_model(settings, process)
    return None


async def prefetch_score_model(settings: Settings, process: ProcessConfig, stop: asyncio.Event) -> None:
    """Download the image encoder ahead of a job. A failure is only logged, since the job tries again."""
    require_allowed_paths(settings, {"score_model": process.sample.score_model})
    source = score_model(settings, process)
    if source is None:
        return
    try:
        await provide_weights(settings, ScoreModelTask(score_model=source), stop)
    except JobError as error:
        log.warning("The model that scores previews was not downloaded. %s", error)
