"""Training examples: each file once for every resolution and flip."""

import itertools
import random
from dataclasses import dataclass

from lorapod.data.captions import caption_variants, with_trigger
from lorapod.data.scan import Item, ScannedDataset
from lorapod.files import sha256
from lorapod_trainer.families import Family
from lorapod_trainer.job import Job
from lorapod_trainer.views import Prompt, View


@dataclass(frozen=True, kw_only=True)
class Example:
    target: View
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
            captions = caption_variants("" if job.process.train.discards_captions else item.caption, trigger, settings)
            frames = _frames(dataset, item)
            for size, flip in itertools.product(dataset.buckets_of(item, job.model), flips):
                controls = family.control_views(item.controls, size, flip)
                dropped = Prompt(with_trigger("", trigger), controls.for_text)
                examples.append(
                    Example(
                        target=View(path=item.path, size=size, flip=flip, frames=frames),
                        controls=controls.for_vae,
                        prompts=tuple(Prompt(caption, controls.for_text) for caption in captions),
                        dropped=dropped if settings.caption_dropout_rate else None,
                        dropout=settings.caption_dropout_rate,
                        strength=settings.network_weight,
                        repeats=settings.num_repeats,
                    )
                )
    return examples


def _frames(dataset: ScannedDataset, item: Item) -> tuple[int, ...]:
    if item.clip is None:
        return ()
    count, settings = dataset.frames_of(item), dataset.settings
    if settings.shrink_video_to_frames:
        return tuple(item.clip.spread(count))
    # A clip is encoded once, so it has one window. Seeding that by content keeps it cached across jobs.
    return tuple(item.clip.by_time(count, settings.fps, random.Random(sha256(item.path)).random()))
