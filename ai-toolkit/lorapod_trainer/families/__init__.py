"""One module for each model family, behind one interface."""

import importlib

from lorapod.models import Model
from lorapod_trainer.families.base import Family

__all__ = ["Family", "family_of"]


def family_of(model: Model) -> type[Family]:
    """Imports only that family, as each one's model classes take a while to load."""
    return getattr(importlib.import_module(f"{__name__}.{model.family}"), model.family.capitalize())
