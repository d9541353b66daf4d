"""Small control images, in the trainer and in the stock pipelines alike."""

from dataclasses import replace
from functools import partial

from lorapod.models.sizes import capped_size, control_sizes


def shrink_controls(monkeypatch, reference, side):
    """Make both the trainer and the edit pipelines resize a control to `side` squared where they would use 1024.

    A megapixel takes minutes in bf16 on a CPU. Each side keeps its own constant, so a wrong one would still show.
    """

    def shrunk(area):
        return side * side if area == 1024 * 1024 else area

    def trainers_sizes(function, model, *args):
        controls = model.controls
        vision = controls.vision and replace(controls.vision, area=shrunk(controls.vision.area))
        controls = replace(controls, vae_area=shrunk(controls.vae_area), vision=vision)
        return function(replace(model, controls=controls), *args)

    for function in (capped_size, control_sizes):
        monkeypatch.setattr(f"lorapod.data.views.{function.__name__}", partial(trainers_sizes, function))
    reference.shrink_controls(monkeypatch, shrunk)
