"""One module for each model family, behind one interface."""

import importlib

from lorapod.models import Model
from lorapod_trainer.families.base import Family

__all__ = ["Family", "family_of"]


def family_of(model: Model) -> type[Family]:
    """Import the class of a model's family. Only that one is imported, as diffusers' classes are slow to load."""
    module = importlib.import_module(f"{__name__}.{model.spec.name}")
    return getattr(module, model.spec.trainer_class)
