"""Which examples make up the batch of each step. The plan knows nothing of ranks, workers or micro-batches.

An epoch shuffles the shards and takes them a window at a time. A window's samples are shuffled and cut into
batches, which are then shuffled. How many batches a window has follows from its shards' totals, so finding
step k cuts one window only.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState  # Unlike Generator, it promises the same stream in every version of NumPy.

from dkd.errors import UserError
from dkd.sdk.student import Batching, ByExamples, ByTokens

_BATCHES_A_WINDOW = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly between 0 and 1.


class SampleIndex(NamedTuple):
    row: int
    """Of the index."""
    examples: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BatchIndices:
    """A batch as arrays: with hundreds of ranks, each looks at few of its samples."""

    rows: np.ndarray
    groups: list[tuple[int, ...]] | None = None
    """The examples of each row, where a sample has several."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice) -> "BatchIndices":
        return BatchIndices(self.rows[which], None if self.groups is None else self.groups[which])

    def __iter__(self) -> Iterator[SampleIndex]:
        return map(SampleIndex, self.rows.tolist(), self.groups or repeat((0,)))

    @property
    def examples(self) -> int:
        return sum(map(len, self.groups)) if self.groups else len(self)


def divide(batch: BatchIndices, rank: int, ranks: int, micro_batches: int) -> list[BatchIndices]:
    """A rank's micro-batches. With few samples, some are empty."""
    return [batch[rank::ranks][number::micro_batches] for number in range(micro_batches)]


class _Packer(ABC):
    """Cuts a window's samples into batches."""

    @abstractmethod
    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        """What each sample adds to the batches of an epoch."""

    @abstractmethod
    def count(self, total: int, largest: int) -> int:
        """The number of batches, given the sum and the largest of the samples' sizes."""

    @abstractmethod
    def cut(self, rows: np.ndarray, sizes: np.ndarray, random: RandomState) -> list[BatchIndices]: ...


@dataclass(frozen=True)
class _TokenPacker(_Packer):
    """Sorts by length, and cuts wherever the running total of tokens passes a multiple of the batch size."""

    batching: ByTokens

    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        return lengths.max(axis=1).astype(np.int64)

    def count(self, total: int, largest: int) -> int:
        if largest > self.batching.tokens:
            raise UserError(
                f"train.batch_tokens is {self.batching.tokens}, and the longest example has {largest} "
                "tokens. Raise it to at least that."
            )
        # The last sample is the longest, and lies in the batch where it starts.
        return (total - largest) // self.batching.tokens + 1

    def cut(self, rows: np.ndarray, sizes: np.ndarray, random: RandomState) -> list[BatchIndices]:
        order = sizes.argsort(kind="stable")
        numbers = (sizes[order].cumsum() - sizes[order]) // self.batching.tokens
        return [BatchIndices(batch) for batch in np.split(rows[order], np.flatnonzero(np.diff(numbers)) + 1)]


@dataclass(frozen=True)
class _ExamplePacker(_Packer):
    """Splits each sample's examples into groups, and gives one group each to the emptiest batches."""

    batching: ByExamples

    def sizes(self, lengths: np.ndarray) -> np.ndarray:
        return np.ones(len(lengths), np.int64) if self.batching.one_each else lengths.sum(axis=1, dtype=np.int64)

    def count(self, total: int, largest: int) -> int:
        return max(-(-total // self.batching.examples), -(-largest // self._group))

    def cut(self, rows: np.ndarray, sizes: np.ndarray, random: RandomState) -> list[BatchIndices]:
        count, most = self.count(int(sizes.sum()), int(sizes.max())), self._group
        batch_rows: list[list[int]] = [[] for _ in range(count)]
        batch_groups: list[list[tuple[int, ...]]] = [[] for _ in range(count)]
        # Ties are broken at random, or the same samples would meet in batch after batch.
        emptiest = [(0, 0.0, number) for number in range(count)]
        for row, size in zip(rows.tolist(), sizes.tolist(), strict=True):
            random.shuffle(examples := list(range(size)))
            starts = range(0, size, most)
            taken = [heappop(emptiest) for _ in starts]
            ties = random.random_sample(len(taken)).tolist()
            for start, (filled, _, number), tie in zip(starts, taken, ties, strict=True):
                batch_rows[number].append(row)
                batch_groups[number].append(group := tuple(examples[start : start + most]))
                heappush(emptiest, (filled + len(group), tie, number))
        return list(map(BatchIndices, map(np.array, batch_rows), batch_groups))

    @property
    def _group(self) -> int:
        return min(self.batching.per_sample, self.batching.examples)


@dataclass(frozen=True)
class _Epoch:
    number: int
    windows: list[np.ndarray]
    starts: list[int]
    """The first batch of each window, and then the number of batches."""


class BatchPlan:
    def __init__(
        self,
        lengths: np.ndarray,
        shard_samples: list[int],
        batching: Batching,
        *,
        window: int,
        seed: int,
        left_out: np.ndarray | None = None,
        repeats: np.ndarray | None = None,
    ) -> None:
        """`lengths` is samples × kinds, in the order of the shards. No batch has the rows that are `left_out`.

        An epoch has each row `repeats` times. With 0.5, it has half of the rows, and the next epoch has the others.
        """
        self.lengths, self.batching, self.seed = lengths, batching, seed
        self._packer = _TokenPacker(batching) if isinstance(batching, ByTokens) else _ExamplePacker(batching)
        self._repeats = None if repeats is None else np.broadcast_to(repeats, len(lengths))
        self._is_used = np.ones(len(lengths), bool) if self._repeats is None else self._repeats > 0
        self.ending: tuple[int, BatchPlan] | None = None
        """After this step, the batches are those of another plan. Epochs are still counted by this one."""
        if left_out is not None:
            self._is_used[left_out] = False
        shards = (slice(*bounds) for bounds in pairwise([0, *accumulate(shard_samples)]))
        self._shards = [shard for shard in shards if self._is_used[shard].any()]
        self._totals, self._largest = self._measure(0)
        # No batch reaches across windows, so a large job's batch would be cut down to the size of one.
        size = batching.tokens if isinstance(batching, ByTokens) else batching.examples
        self.window = max(window, -(-_BATCHES_A_WINDOW * size * len(self._totals) // max(1, int(self._totals.sum()))))
        self._epoch_starts = [0]
        self._epoch = self._lay_out(0)
        self._batches: tuple[tuple[int, int], list[BatchIndices]] | None = None

    def steps_in(self, epochs: int) -> int:
        while len(self._epoch_starts) <= epochs:
            self._add_epoch()
        return self._epoch_starts[epochs]

    def epoch_of(self, step: int) -> int:
        """Steps count from 1, and epochs from 0."""
        while self._epoch_starts[-1] < step:
            self._add_epoch()
        return bisect_right(self._epoch_starts, step - 1) - 1

    def ends_epoch(self, step: int) -> bool:
        return self.epoch_of(step + 1) != self.epoch_of(step)

    def batch(self, step: int) -> BatchIndices:
        """A step's global batch."""
        if self.ending and step > self.ending[0]:
            return self.ending[1].batch(step - self.ending[0])
        epoch = self.epoch_of(step)
        if self._epoch.number != epoch:
            self._epoch = self._lay_out(epoch)
        position = step - 1 - self._epoch_starts[epoch]
        window = bisect_right(self._epoch.starts, position) - 1
        if self._batches is None or self._batches[0] != (epoch, window):
            self._batches = (epoch, window), self._cut(window)
        return self._batches[1][position - self._epoch.starts[window]]

    def tokens(self, lengths: np.ndarray) -> int:
        """In the samples with these lengths; 0 where batches are not by tokens."""
        return int(self._packer.sizes(lengths).sum()) if isinstance(self.batching, ByTokens) else 0

    def _add_epoch(self) -> None:
        self._epoch_starts.append(self._epoch_starts[-1] + self._lay_out(len(self._epoch_starts) - 1).starts[-1])

    def _rows(self, shard: slice, epoch: int) -> np.ndarray:
        """Those of the shard that the epoch has, with their repeats."""
        rows = shard.start + np.flatnonzero(self._is_used[shard])
        if self._repeats is None:
            return rows
        repeats, offsets = self._repeats[rows].astype(np.float64), (rows + self.seed) * _GOLDEN_RATIO % 1
        times = np.floor((epoch + 1) * repeats + offsets) - np.floor(epoch * repeats + offsets)
        return np.repeat(rows, times.astype(int))

    def _measure(self, epoch: int) -> np.ndarray:
        """2 × shards: the sum and the largest of the sizes of their samples in the epoch"""
        sizes = (self._packer.sizes(self.lengths[self._rows(shard, epoch)]) for shard in self._shards)
        return np.array([(size.sum(), size.max(initial=0)) for size in sizes]).T

    def _lay_out(self, epoch: int) -> _Epoch:
        shards = RandomState([self.seed, epoch]).permutation(len(self._totals))
        windows = np.array_split(shards, -(-len(shards) // self.window))
        totals, largest = (self._totals, self._largest) if self._repeats is None else self._measure(epoch)
        counts = (totals[w].any() and self._packer.count(int(totals[w].sum()), int(largest[w].max())) for w in windows)
        return _Epoch(epoch, windows, [0, *accumulate(map(int, counts))])

    def _cut(self, window: int) -> list[BatchIndices]:
        random = RandomState([self.seed, self._epoch.number, window])
        shards = (self._shards[number] for number in self._epoch.windows[window])
        rows = random.permutation(np.concatenate([self._rows(shard, self._epoch.number) for shard in shards]))
        batches = self._packer.cut(rows, self._packer.sizes(self.lengths[rows]), random)
        return [batches[i] for i in random.permutation(len(batches))]
