"""Micro-batches. The nth one, with its noise and its dropout, depends only on the seed and on n."""

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorapod.config.checks import ExpertTurns
from lorapod.config.schema import TrainConfig
from lorapod.core.threads import prefetched
from lorapod.hardware.machine import Ranks
from lorapod.models import Expert
from lorapod_trainer import flow
from lorapod_trainer.batch import Batch, Conditioning
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.data.examples import Example
from lorapod_trainer.data.sampler import Sampler
from lorapod_trainer.families import Family
from lorapod_trainer.views import Prompt, View

_LEVEL_DRAWS = 128
_LOOK_AHEAD = 50_000  # micro-batches; a shape that first comes later still trains, but is not replayed


def load_conditioning(
    family: Family, cache: EncoderCache, prompts: Sequence[Prompt], controls: Sequence[Sequence[View]]
) -> Conditioning:
    """`prompts` and `controls` have one entry for each item of the batch."""
    return Conditioning(
        family.stack_text([cache.get(prompt) for prompt in prompts]),
        [torch.stack([cache.latents(view) for view in views]) for views in zip(*controls, strict=True)],
    )


class Batches:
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
        # Each process takes as many items of a batch. Those past its end are repeats that weigh nothing.
        count = math.ceil(train.batch_size / ranks.size)
        places = range(ranks.rank * count, (ranks.rank + 1) * count)
        self._share = [place % train.batch_size for place in places]
        self._factors = [count * ranks.size / train.batch_size * (place < train.batch_size) for place in places]
        self._cache, self._family, self._train, self._turns, self._seed = cache, family, train, turns, seed
        self._rank = ranks.rank
        self._has_masks = any(example.mask for example in examples)
        self.ordering = Sampler(examples, train.batch_size, turns, seed)

    def stream(self, first: int = 0) -> Generator[Batch, None, None]:
        """The job's micro-batches from `first` on, read ahead of their use."""
        return prefetched(self._staged, range(first, self._train.steps * self._train.gradient_accumulation), ahead=3)

    def one_of_each_shape(self, first: int = 0) -> list[Batch]:
        """Return a micro-batch of each shape that comes from `first` on. All processes get the same shapes."""
        end = min(first + _LOOK_AHEAD, self._train.steps * self._train.gradient_accumulation)
        indexes: dict[object, int] = {}
        for index in range(first, end):
            example = self.ordering.at(index)[0]
            indexes.setdefault((example.bucket, bool(example.preserved), self._turns.at(index)), index)
        return [self.at(index) for index in indexes.values()]

    def at(self, index: int) -> Batch:
        """This process's share of it. The mean of the processes' losses is the whole batch's."""
        rng = random.Random(f"batch {self._seed} {index}")
        examples, expert = self.ordering.at(index), self._turns.at(index)
        prompts = [e.dropped if e.dropped and rng.random() < e.dropout else rng.choice(e.prompts) for e in examples]
        own = [examples[place] for place in self._share]
        latents = torch.stack([self._cache.latents(example.target) for example in own])
        shift = self._family.shift(latents.shape)
        levels = [flow.draw_level(rng, self._train, shift, expert.noise_range) for _ in examples]
        noise = torch.randn(
            len(examples), *latents.shape[1:], generator=torch.Generator().manual_seed(rng.getrandbits(63))
        )
        prompts, levels = [prompts[place] for place in self._share], [levels[place] for place in self._share]
        weights = torch.stack(torch.broadcast_tensors(*map(self._weights, own, levels, self._factors)))
        if self._has_masks:  # a batch has one shape whether or not its own examples have masks
            weights = weights.expand(-1, -1, -1, *latents.shape[-2:]).contiguous()
        batch = Batch(
            latents=latents,
            noise=noise[self._share],
            levels=torch.tensor(levels),
            weights=weights,
            conditioning=load_conditioning(self._family, self._cache, prompts, [e.controls for e in own]),
            expert=expert,
            strength=examples[0].strength,
            dropout_seed=random.Random(f"dropout {self._seed} {index} {self._rank}").getrandbits(63),
        )
        if not examples[0].preserved:
            return batch
        prompts = [rng.choice(example.preserved) for example in examples]
        factors = torch.tensor(self._factors).view(-1, 1, 1, 1, 1) * self._train.diff_output_preservation_multiplier
        conditioning = load_conditioning(
            self._family, self._cache, [prompts[place] for place in self._share], [e.controls for e in own]
        )
        return replace(batch, preserved=replace(batch, weights=factors, conditioning=conditioning))

    def fixed(self, example: Example, expert: Expert, number: int, count: int) -> Batch:
        """One of `count` that stand for the expert's noise levels in equal shares, and are the same in every job."""
        latents, rng = self._cache.latents(example.target)[None], random.Random("levels")
        shift = self._family.shift(latents.shape)
        drawn = sorted(flow.draw_level(rng, self._train, shift, expert.noise_range) for _ in range(_LEVEL_DRAWS))
        level = drawn[int((number + 0.5) / count * _LEVEL_DRAWS)]
        return Batch(
            latents=latents,
            noise=torch.randn(latents.shape, generator=torch.Generator().manual_seed(number)),
            levels=torch.tensor([level]),
            weights=self._weights(example, level, 1)[None],
            conditioning=load_conditioning(self._family, self._cache, example.prompts[:1], [example.controls]),
            expert=expert,
            strength=example.strength,
        )

    def _weights(self, example: Example, level: float, factor: float) -> Tensor:
        factor *= self._train.reg_weight if example.is_reg else 1
        weight = torch.full((1, 1, 1, 1), factor * flow.loss_weight(level, self._train))
        if example.mask is None:
            return weight
        black, white = example.mask_weights
        mask = black + (white - black) * self._cache.latents(example.mask)
        # To a mean of 1, so that a small subject is learned as fast as a large one.
        return weight * mask / mask.mean().clamp(min=1e-6)

    def _staged(self, index: int) -> Batch:
        if self._family.device.type != "cuda":
            return self.at(index)
        # From pinned memory, the copy to the card does not make the host wait.
        with torch.cuda.device(self._family.device):
            return self.at(index).map(Tensor.pin_memory)
