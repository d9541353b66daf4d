"""Which examples make up the nth micro-batch."""

import collections
import functools
import math
import random

from lorapod.config.checks import ExpertTurns
from lorapod_trainer.data.examples import Example


class Sampler:
    """The order of the examples. If some are for regularisation, they get every second micro-batch of each expert."""

    def __init__(self, examples: list[Example], batch_size: int, turns: ExpertTurns, seed: int) -> None:
        trained = [example for example in examples if not example.held_out]
        self._turns = turns
        self._concept = _Epochs([example for example in trained if not example.is_reg], batch_size, f"epoch {seed}")
        self._reg = _Epochs([example for example in trained if example.is_reg], batch_size, f"reg {seed}")
        self.per_epoch = self._concept.length  # in micro-batches
        if self._reg.length:
            self.per_epoch *= 2

    def at(self, index: int) -> list[Example]:
        """Return the examples of a micro-batch."""
        if not self._reg.length:
            return self._concept.at(index)
        reg_before = self._reg_batches_before(index)
        is_reg = self._reg_batches_before(index + 1) > reg_before
        if is_reg:
            return self._reg.at(reg_before)
        return self._concept.at(index - reg_before)

    def _reg_batches_before(self, index: int) -> int:
        """Count the micro-batches before `index` that are for regularisation."""
        turn_length = self._turns.length
        experts = len(self._turns.experts)
        rounds, rest = divmod(index, turn_length * experts)
        count = 0
        for turn in range(experts):
            in_this_round = min(max(rest - turn * turn_length, 0), turn_length)
            batches_of_expert = rounds * turn_length + in_this_round
            count += batches_of_expert // 2
        return count


class _Epochs:
    """An endless series of epochs, each of which is shuffled anew."""

    def __init__(self, examples: list[Example], batch_size: int, seed: str) -> None:
        self._batch_size = batch_size
        self._seed = seed
        self._buckets: dict[object, list[Example]] = collections.defaultdict(list)
        for example in examples:
            self._buckets[example.bucket] += [example] * example.repeats
        self.length = sum(math.ceil(len(bucket) / batch_size) for bucket in self._buckets.values())
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def at(self, index: int) -> list[Example]:
        epoch, position = divmod(index, self.length)
        return self._epoch(epoch)[position]

    def _shuffled(self, epoch: int) -> list[list[Example]]:
        """Return an epoch's batches. No example is left out: a bucket's last batch is filled up from its first."""
        rng = random.Random(f"{self._seed} {epoch}")
        batches = []
        for bucket in self._buckets.values():
            shuffled = rng.sample(bucket, len(bucket))
            for start in range(0, len(shuffled), self._batch_size):
                positions = range(start, start + self._batch_size)
                batches.append([shuffled[position % len(shuffled)] for position in positions])
        rng.shuffle(batches)
        return batches
