"""Checking the distilled transformer that previews are generated on."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.formats.model_file import transformer_config
from lorapod.models import DISTILLED, Model
from lorapod.weights.single_file import read_local_file


def check_distilled(model: Model, paths: Mapping[str, Path]) -> None:
    """Raise unless the distilled transformer can take the place of the one that is trained."""
    if paths[DISTILLED].is_file():
        read_local_file(model, paths[DISTILLED])
    trained, distilled = (transformer_config(model, paths[name]) for name in ("transformer", DISTILLED))
    is_same_class = distilled.get("_class_name", model.transformer_class) == model.transformer_class
    with contextlib.suppress(TypeError, ValueError):  # sizes that are not numbers
        if is_same_class and model.spec.architecture(distilled) == model.spec.architecture(trained):
            return
    raise JobError(
        "weights",
        f"{paths[DISTILLED]} has another architecture than the transformer that is trained. Set "
        "model.distilled_name_or_path to a distilled copy of that transformer.",
    )


def fallback_warning(error: JobError) -> str:
    """Say that the previews do without the distilled transformer, because of this error."""
    return f"Previews are generated on the model that is trained, because its distilled model cannot be used. {error}"
