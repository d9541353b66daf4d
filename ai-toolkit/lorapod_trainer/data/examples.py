"""Training examples: each file once for every resolution and flip."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from lorapod.config.trigger import caption_variants, trigger_as_placeholder, with_trigger
from lorapod.data.items import Item, ScannedDataset
from lorapod.models.sizes import Size
from lorapod_trainer.families import Family
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.views import Prompt, View, start_clip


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
    train = job.process.train
    settings = dataset.settings
    trigger = "" if settings.is_reg else job.process.trigger_word
    caption = "" if train.discards_captions else dataset.caption_of(item)
    captions = caption_variants(caption, trigger, settings)
    class_captions = []
    if train.diff_output_preservation and trigger and not item.held_out:
        template = trigger_as_placeholder(caption, trigger)
        class_captions = caption_variants(template, train.diff_output_preservation_class, settings)

    mask_weights = (settings.mask_min_value, 1.0)
    if settings.invert_mask:
        mask_weights = (1.0, settings.mask_min_value)
    flips = itertools.product(sorted({False, settings.flip_x}), sorted({False, settings.flip_y}))
    for size, flip in itertools.product(dataset.buckets_of(item, job.model), flips):
        controls = family.control_views(item.controls, size, flip)
        dropped = Prompt(with_trigger("", trigger), controls.for_text)
        target = View(path=item.path, size=size, flip=flip, frames=item.frames)
        yield Example(
            target=target,
            mask=_mask_view(item, size, flip),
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


def _mask_view(item: Item, size: Size, flip: tuple[bool, bool]) -> View | None:
    if item.mask is None:
        return None
    return View(path=item.mask, size=size, flip=flip, kind="alpha" if item.mask == item.path else "mask")
