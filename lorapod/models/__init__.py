"""The model table. `spec.py` defines its records, and each family's file fills them in."""

from collections.abc import Mapping

from lorapod.models import flux, flux2, flux3, krea2, qwen, qwen21, wan, zimage
from lorapod.models.spec import DISTILLED, Expert, FamilySpec, Model, Source

__all__ = [
    "DEFAULT_MODEL",
    "DISTILLED",
    "FAMILIES",
    "MODELS",
    "RECOVERY",
    "RECOVERY_REPO",
    "Expert",
    "FamilySpec",
    "Model",
    "Source",
    "stock_model",
]

# The order is public: add new models at the end.
_TABLE = (
    wan.WAN21_1B,
    wan.WAN21_14B,
    wan.WAN22_14B,
    qwen.QWEN_IMAGE,
    qwen.QWEN_IMAGE_EDIT,
    qwen.QWEN_IMAGE_EDIT_2509,
    flux.FLUX_DEV,
    flux.FLUX_SCHNELL,
    qwen.QWEN_IMAGE_2512,
    qwen.QWEN_IMAGE_EDIT_2511,
    zimage.ZIMAGE_TURBO,
    zimage.ZIMAGE,
    krea2.KREA2,
    wan.WAN22_14B_I2V,
    flux2.FLUX2_KLEIN_4B,
    flux2.FLUX2_KLEIN_9B,
    flux3.FLUX3_KLEIN,
    qwen21.QWEN_IMAGE_21,
)

MODELS: Mapping[str, Model] = {model.key: model for model in _TABLE}
FAMILIES: Mapping[str, FamilySpec] = {model.family: model.spec for model in _TABLE}
DEFAULT_MODEL = "wan22_14b"
RECOVERY = "recovery_adapter"  # the name of an accuracy recovery adapter among a job's weights
RECOVERY_REPO = "ostris/accuracy_recovery_adapters"


def stock_model(repo: str) -> Model | None:
    """Return the model whose stock weights this Hub repo holds."""
    for model in MODELS.values():
        if repo.lower() in map(str.lower, (*model.repos, *model.repacks)):
            return model
    return None
