"""Which examples make up the nth micro-batch."""

import collections
import functools
import math
import random

from lorapod.config.checks import ExpertTurns
from lorapod_trainer.data.examples import Example


class Sampler:
    """With regularisation examples, every second micro-batch of each expert is theirs."""

    def __init__(self, examples: list[Example], batch_size: int, turns: ExpertTurns, seed: int) -> None:
        trained, self._turns = [example for example in examples if not example.held_out], turns
        self._own = _Epochs([example for example in trained if not example.is_reg], batch_size, f"epoch {seed}")
        self._regular = _Epochs([example for example in trained if example.is_reg], batch_size, f"reg {seed}")
        self.per_epoch = self._own.length * (2 if self._regular.length else 1)

    def at(self, index: int) -> list[Example]:
        if not self._regular.length:
            return self._own.at(index)
        before = self._regular_before(index)
        return self._regular.at(before) if self._regular_before(index + 1) > before else self._own.at(index - before)

    def _regular_before(self, index: int) -> int:
        length, experts = self._turns.length, len(self._turns.experts)
        rounds, rest = divmod(index, length * experts)
        return sum((rounds * length + min(max(rest - turn * length, 0), length)) // 2 for turn in range(experts))


class _Epochs:
    def __init__(self, examples: list[Example], batch_size: int, seed: str) -> None:
        self._size, self._seed = batch_size, seed
        self._buckets: dict[object, list[Example]] = collections.defaultdict(list)
        for example in examples:
            self._buckets[example.bucket] += [example] * example.repeats
        self.length = sum(math.ceil(len(bucket) / batch_size) for bucket in self._buckets.values())
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def at(self, index: int) -> list[Example]:
        epoch, position = divmod(index, self.length)
        return self._epoch(epoch)[position]

    def _shuffled(self, epoch: int) -> list[list[Example]]:
        """Every example is in every epoch: a bucket's last batch is filled up from its first."""
        rng, size = random.Random(f"{self._seed} {epoch}"), self._size
        batches = []
        for bucket in self._buckets.values():
            order = rng.sample(bucket, len(bucket))
            starts = range(0, len(order), size)
            batches += [[order[(start + n) % len(order)] for n in range(size)] for start in starts]
        rng.shuffle(batches)
        return batches
