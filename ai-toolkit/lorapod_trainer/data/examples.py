"""Training examples: each file once for every resolution and flip."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.config.trigger import with_trigger
from lorapod.data.captions.trained_captions import class_variants, trained_variants
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.views import Prompt, View, mask_view, start_clip
from lorapod_trainer.families import Family
from lorapod_trainer.job import TrainerJob


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    target: View
    mask: View | None
    mask_weights: tuple[float, float]  # the loss's weights where the mask is black, and where it is white
    controls: tuple[View, ...]  # for an image-to-video model, the start clip
    prompts: tuple[Prompt, ...]  # one is drawn for each use
    dropped: Prompt | None  # what caption dropout leaves: the trigger word and the controls
    dropout: float
    # For output preservation: the prompts with the class word in place of the trigger word.
    preserved: tuple[Prompt, ...]
    is_reg: bool
    held_out: bool
    strength: float
    repeats: int

    @property
    def bucket(self) -> tuple[object, ...]:
        """Return a value that is equal for examples that can share a batch."""
        return (self.target.size, len(self.target.frames), tuple(view.size for view in self.controls), self.strength)


def examples_of(job: TrainerJob, family: Family) -> list[Example]:
    examples: list[Example] = []
    for dataset in job.datasets:
        for item in dataset.items:
            examples += _examples_of_item(job, family, dataset, item)
    return examples


def _examples_of_item(job: TrainerJob, family: Family, dataset: ScannedDataset, item: Item) -> Iterator[Example]:
    settings = dataset.settings
    captions = trained_variants(job.model, job.process, dataset, item)
    class_captions = class_variants(job.model, job.process, dataset, item)

    mask_weights = (settings.mask_min_value, 1.0)
    if settings.invert_mask:
        mask_weights = (1.0, settings.mask_min_value)
    flips = itertools.product(sorted({False, settings.flip_x}), sorted({False, settings.flip_y}))
    for size, flip in itertools.product(dataset.buckets_of(item, job.model), flips):
        controls = family.control_views(item.controls, size, flip)
        dropped = Prompt(with_trigger("", job.process.trigger_of(settings)), controls.for_text)
        target = View(path=item.path, size=size, flip=flip, frames=item.frames)
        yield Example(
            target=target,
            mask=mask_view(item, size, flip),
            mask_weights=mask_weights,
            controls=(start_clip(target),) if job.model.starts_from_picture else controls.for_vae,
            prompts=tuple(Prompt(text, controls.for_text) for text in captions),
            dropped=dropped if settings.caption_dropout_rate else None,
            dropout=settings.caption_dropout_rate,
            preserved=tuple(Prompt(text, controls.for_text) for text in class_captions),
            is_reg=settings.is_reg,
            held_out=item.held_out,
            strength=settings.network_weight,
            repeats=settings.num_repeats * item.repeats,
        )
