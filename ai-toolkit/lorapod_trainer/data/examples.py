"""Training examples: each file once for every resolution and flip."""

import itertools
from dataclasses import dataclass

from lorapod.config.trigger import caption_variants, trigger_as_placeholder, with_trigger
from lorapod.data.items import Item
from lorapod.models.sizes import Size
from lorapod_trainer.families import Family
from lorapod_trainer.job import TrainerJob
from lorapod_trainer.views import Prompt, View


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    target: View
    mask: View | None
    mask_weights: tuple[float, float]  # of black, and of white
    controls: tuple[View, ...]
    prompts: tuple[Prompt, ...]  # one is drawn for each use
    dropped: Prompt | None  # what caption dropout leaves: the trigger word and the controls
    dropout: float
    preserved: tuple[Prompt, ...]  # with the class for the trigger word: what these draw is to stay as it is
    is_reg: bool
    held_out: bool
    strength: float
    repeats: int

    @property
    def bucket(self) -> tuple[object, ...]:
        """Examples can share a batch if this is equal."""
        return (self.target.size, len(self.target.frames), tuple(view.size for view in self.controls), self.strength)


def examples_of(job: TrainerJob, family: Family) -> list[Example]:
    train, examples = job.process.train, []
    for dataset in job.datasets:
        settings = dataset.settings
        trigger = "" if settings.is_reg else job.process.trigger_word
        flips = list(itertools.product(sorted({False, settings.flip_x}), sorted({False, settings.flip_y})))
        for item in dataset.items:
            caption = "" if train.discards_captions else dataset.caption_of(item)
            captions, preserved = caption_variants(caption, trigger, settings), []
            if train.diff_output_preservation and trigger and not item.held_out:
                marked = trigger_as_placeholder(caption, trigger)
                preserved = caption_variants(marked, train.diff_output_preservation_class, settings)
            for size, flip in itertools.product(dataset.buckets_of(item, job.model), flips):
                controls = family.control_views(item.controls, size, flip)
                dropped = Prompt(with_trigger("", trigger), controls.for_text)
                examples.append(
                    Example(
                        target=View(path=item.path, size=size, flip=flip, frames=item.frames),
                        mask=_mask(item, size, flip),
                        mask_weights=(1.0, settings.mask_min_value)
                        if settings.invert_mask
                        else (settings.mask_min_value, 1.0),
                        controls=controls.for_vae,
                        prompts=tuple(Prompt(caption, controls.for_text) for caption in captions),
                        dropped=dropped if settings.caption_dropout_rate else None,
                        dropout=settings.caption_dropout_rate,
                        preserved=tuple(Prompt(caption, controls.for_text) for caption in preserved),
                        is_reg=settings.is_reg,
                        held_out=item.held_out,
                        strength=settings.network_weight,
                        repeats=settings.num_repeats * item.repeats,
                    )
                )
    return examples


def _mask(item: Item, size: Size, flip: tuple[bool, bool]) -> View | None:
    if item.mask is None:
        return None
    return View(path=item.mask, size=size, flip=flip, kind="alpha" if item.mask == item.path else "mask")
