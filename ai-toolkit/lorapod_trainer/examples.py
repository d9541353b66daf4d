"""Training examples: each file once for every resolution and flip."""

import itertools
from dataclasses import dataclass

from lorapod.data.buckets import Size
from lorapod.data.captions import caption_variants, with_trigger
from lorapod.data.items import Item
from lorapod_trainer.families import Family
from lorapod_trainer.job import Job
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
    strength: float
    repeats: int

    @property
    def bucket(self) -> tuple[object, ...]:
        """Examples can share a batch if this is equal."""
        return (self.target.size, len(self.target.frames), tuple(view.size for view in self.controls), self.strength)


def examples_of(job: Job, family: Family) -> list[Example]:
    trigger, examples = job.process.trigger_word, []
    for dataset in job.datasets:
        settings = dataset.settings
        flips = list(itertools.product(sorted({False, settings.flip_x}), sorted({False, settings.flip_y})))
        for item in dataset.items:
            captions = caption_variants(
                "" if job.process.train.discards_captions else dataset.caption_of(item), trigger, settings
            )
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
                        strength=settings.network_weight,
                        repeats=settings.num_repeats * item.repeats,
                    )
                )
    return examples


def _mask(item: Item, size: Size, flip: tuple[bool, bool]) -> View | None:
    if item.mask is None:
        return None
    return View(path=item.mask, size=size, flip=flip, kind="alpha" if item.mask == item.path else "mask")
