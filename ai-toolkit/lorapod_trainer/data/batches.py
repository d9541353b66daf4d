"""Micro-batches. The nth one, with its noise and its dropout, depends only on the seed and on n."""

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lorapod.config.checks import ExpertTurns
from lorapod.config.schema import TrainConfig
from lorapod.core.threads import prefetched
from lorapod.data.views import Prompt, View
from lorapod.hardware.machine import Ranks
from lorapod.models import Expert
from lorapod_trainer import flow
from lorapod_trainer.batch import Batch, Conditioning
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.data.examples import Example
from lorapod_trainer.data.sampler import Sampler
from lorapod_trainer.families import Family

_Value = TypeVar("_Value")
_LEVEL_DRAWS = 128
_LOOK_AHEAD = 50_000  # micro-batches; a shape that first comes later still trains, but gets no CUDA graph


def load_conditioning(
    family: Family, cache: EncoderCache, prompts: Sequence[Prompt], controls: Sequence[Sequence[View]]
) -> Conditioning:
    """Read a batch's conditioning from the cache. `prompts` and `controls` have one entry for each item."""
    return Conditioning(
        family.stack_text([cache.get(prompt) for prompt in prompts]),
        [torch.stack([cache.latents(view) for view in views]) for views in zip(*controls, strict=True)],
    )


class Batches:
    """Makes this process's share of each micro-batch."""

    def __init__(
        self,
        examples: list[Example],
        cache: EncoderCache,
        family: Family,
        train: TrainConfig,
        turns: ExpertTurns,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self._cache = cache
        self._family = family
        self._train = train
        self._turns = turns
        self._seed = seed
        self._rank = ranks.rank
        self._total = train.steps * train.gradient_accumulation
        self._has_masks = any(example.mask for example in examples)
        self._share, self._loss_factors = _share_of_batch(train.batch_size, ranks)
        self.sampler = Sampler(examples, train.batch_size, turns, seed)

    def stream(self, first: int = 0) -> Generator[Batch, None, None]:
        """Yield the job's micro-batches from index `first` on. They are read ahead of their use."""
        return prefetched(self._pinned, range(first, self._total), ahead=3)

    def one_of_each_shape(self, first: int = 0) -> list[Batch]:
        """Return a micro-batch of each shape that comes from `first` on. All processes get the same shapes."""
        first_index_of_shape: dict[object, int] = {}
        for index in range(first, min(first + _LOOK_AHEAD, self._total)):
            example = self.sampler.at(index)[0]
            shape = (example.bucket, bool(example.preserved), self._turns.at(index))
            first_index_of_shape.setdefault(shape, index)
        return [self.at(index) for index in first_index_of_shape.values()]

    def at(self, index: int) -> Batch:
        """Return this process's share of a micro-batch. The mean of the processes' losses is the whole batch's loss.

        Every process draws the random values of the whole batch, so they do not depend on the number of processes.
        """
        rng = random.Random(f"batch {self._seed} {index}")
        examples = self.sampler.at(index)
        expert = self._turns.at(index)
        own_examples = self._own(examples)
        prompts = [_draw_prompt(example, rng) for example in examples]
        latents = torch.stack([self._cache.latents(example.target) for example in own_examples])
        shift = self._family.shift(latents.shape)
        levels = [flow.draw_level(rng, self._train, shift, expert.noise_range) for _ in examples]
        noise_generator = torch.Generator().manual_seed(rng.getrandbits(63))
        noise = torch.randn(len(examples), *latents.shape[1:], generator=noise_generator)

        own_levels = self._own(levels)
        item_weights = map(self._loss_weights, own_examples, own_levels, self._loss_factors)
        weights = torch.stack(torch.broadcast_tensors(*item_weights))
        if self._has_masks:  # a batch has one shape whether or not its own examples have masks
            weights = weights.expand(-1, -1, -1, *latents.shape[-2:]).contiguous()
        controls = [example.controls for example in own_examples]
        batch = Batch(
            latents=latents,
            noise=noise[self._share],
            levels=torch.tensor(own_levels),
            weights=weights,
            conditioning=load_conditioning(self._family, self._cache, self._own(prompts), controls),
            expert=expert,
            strength=examples[0].strength,
            dropout_seed=random.Random(f"dropout {self._seed} {index} {self._rank}").getrandbits(63),
        )
        if not examples[0].preserved:
            return batch
        class_prompts = [rng.choice(example.preserved) for example in examples]
        return self._with_preserved(batch, self._own(class_prompts), controls)

    def fixed(self, example: Example, expert: Expert, number: int, count: int) -> Batch:
        """Return batch `number` of the `count` in an evaluation. Its noise and level are the same in every job.

        Each batch stands for an equal share of the expert's noise levels.
        """
        latents = self._cache.latents(example.target)[None]
        shift = self._family.shift(latents.shape)
        rng = random.Random("levels")
        levels = sorted(flow.draw_level(rng, self._train, shift, expert.noise_range) for _ in range(_LEVEL_DRAWS))
        level = levels[int((number + 0.5) / count * _LEVEL_DRAWS)]
        return Batch(
            latents=latents,
            noise=torch.randn(latents.shape, generator=torch.Generator().manual_seed(number)),
            levels=torch.tensor([level]),
            weights=self._loss_weights(example, level, 1)[None],
            conditioning=load_conditioning(self._family, self._cache, example.prompts[:1], [example.controls]),
            expert=expert,
            strength=example.strength,
        )

    def _own(self, values: Sequence[_Value]) -> list[_Value]:
        """Select this process's values from those of a whole batch."""
        return [values[position] for position in self._share]

    def _with_preserved(self, batch: Batch, prompts: Sequence[Prompt], controls: Sequence[Sequence[View]]) -> Batch:
        multiplier = self._train.diff_output_preservation_multiplier
        weights = torch.tensor(self._loss_factors).view(-1, 1, 1, 1, 1) * multiplier
        conditioning = load_conditioning(self._family, self._cache, prompts, controls)
        return replace(batch, preserved=replace(batch, weights=weights, conditioning=conditioning))

    def _loss_weights(self, example: Example, level: float, factor: float) -> Tensor:
        """Return one item's weights: (1, 1, 1, 1), or with a mask (1, 1, height, width)."""
        if example.is_reg:
            factor *= self._train.reg_weight
        weight = torch.full((1, 1, 1, 1), factor * flow.loss_weight(level, self._train))
        if example.mask is None:
            return weight
        black, white = example.mask_weights
        mask = black + (white - black) * self._cache.latents(example.mask)
        # The mask is scaled to a mean of 1, so that a small subject is learned as fast as a large one.
        return weight * mask / mask.mean().clamp(min=1e-6)

    def _pinned(self, index: int) -> Batch:
        """Return a micro-batch in pinned memory, from which a copy to the GPU does not make the host wait."""
        if self._family.device.type != "cuda":
            return self.at(index)
        with torch.cuda.device(self._family.device):
            return self.at(index).map(Tensor.pin_memory)


def _share_of_batch(batch_size: int, ranks: Ranks) -> tuple[list[int], list[float]]:
    """Return the positions in a batch that this process takes, and the factor on the loss of each.

    All processes take the same number of items. An item beyond the batch's end is a repeat with a factor of zero.
    """
    count = math.ceil(batch_size / ranks.size)
    positions = range(ranks.rank * count, (ranks.rank + 1) * count)
    factor = count * ranks.size / batch_size
    factors = [factor if position < batch_size else 0.0 for position in positions]
    return [position % batch_size for position in positions], factors


def _draw_prompt(example: Example, rng: random.Random) -> Prompt:
    if example.dropped and rng.random() < example.dropout:
        return example.dropped
    return rng.choice(example.prompts)
