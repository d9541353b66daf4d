"""For each family: how to build its tiny model, and how to drive its stock pipeline. Each has a module here."""

import importlib


def reference_for(model):
    return importlib.import_module(f"{__name__}.{model.family}").Reference(model)
