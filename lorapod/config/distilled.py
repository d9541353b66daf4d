"""Whether a job's previews are generated on its model's distilled sibling, and where those weights come from."""

from lorapod.config.checks import is_stock
from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.models import DISTILLED, Model
from lorapod.models.spec import Distilled

PREVIEWS_WITHOUT_DISTILLED = "Only previews need these weights. To do without them, set sample.distilled to false."


def distilled_source(model: Model, base: ModelConfig) -> str | None:
    """Return the repo or folder of the distilled weights on which the job's LoRA is used, if there are any.

    The stock ones lack what a fine-tune has learned, so a fine-tune has only those that the job names.
    """
    if model.distilled is None:
        return None
    stock = model.distilled.repo if is_stock(model, base) else None
    return base.model_paths.get(DISTILLED) or base.distilled_name_or_path or stock


def previewed_distilled(model: Model, process: ProcessConfig) -> Distilled | None:
    """Return the distilled model if the job's previews need it."""
    is_wanted = process.sample.distilled and not process.train.disable_sampling
    return model.distilled if is_wanted and distilled_source(model, process.model) else None


def with_previews_on(process: ProcessConfig, *, distilled: bool) -> ProcessConfig:
    """Return the job with another value of `sample.distilled`."""
    return process.model_copy(update={"sample": process.sample.model_copy(update={"distilled": distilled})})
