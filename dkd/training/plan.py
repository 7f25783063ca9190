"""Decides which examples make up the batch of each step. The plan knows nothing of ranks, workers or micro-batches.

An epoch shuffles the shards, and takes them a window of several at a time. A window's samples are shuffled and cut
into batches, and those batches are shuffled again. The number of batches in a window follows from its shards' total
sizes. So finding the batch of any step means cutting only one window, and a resume is quick.

A *row* is a sample's position in the training split. Users' runs depend on the order, so it must never change.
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

_MIN_BATCHES_PER_WINDOW = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # The fractional parts of its multiples spread evenly between 0 and 1.


class SampleIndex(NamedTuple):
    """Identifies a sample, and which of its examples a batch has."""

    row: int
    examples: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BatchIndices:
    """Lists the samples of a batch.

    It holds an array, and makes a `SampleIndex` only on demand, because each of hundreds of ranks needs few of them.
    """

    rows: np.ndarray
    groups: list[tuple[int, ...]] | None = None
    """The examples that the batch takes from each row. It is None where batches are by tokens."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice) -> "BatchIndices":
        groups = None if self.groups is None else self.groups[selection]
        return BatchIndices(self.rows[selection], groups)

    def __iter__(self) -> Iterator[SampleIndex]:
        # Where batches are by tokens there are no groups, and each sample is one example, with the index 0.
        return map(SampleIndex, self.rows.tolist(), self.groups or repeat((0,)))

    @property
    def examples(self) -> int:
        """The number of examples in the batch."""
        return sum(map(len, self.groups)) if self.groups else len(self)


def split_batch(batch: BatchIndices, rank: int, world_size: int, micro_batches: int) -> list[BatchIndices]:
    """Returns one rank's micro-batches of a global batch. If the batch has few samples, some of them are empty."""
    rank_batch = batch[rank::world_size]
    return [rank_batch[index::micro_batches] for index in range(micro_batches)]


class _Batcher(ABC):
    """Cuts a window's samples into batches. Sizes are in the batcher's unit: tokens or examples."""

    batch_size: int

    @abstractmethod
    def sample_sizes(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the size of each sample, as [samples], given `lengths` as [samples, kinds of length]."""

    @abstractmethod
    def count_batches(self, total_size: int, max_size: int) -> int:
        """Returns how many batches `cut` makes, given the sum and the maximum of the samples' sizes."""

    @abstractmethod
    def cut(self, rows: np.ndarray, sizes: np.ndarray, rng: RandomState) -> list[BatchIndices]:
        """Returns batches that together hold every example of these rows once."""


class _TokenBatcher(_Batcher):
    """Sorts samples by length, and cuts wherever the running total of tokens passes a multiple of the batch size."""

    def __init__(self, batching: ByTokens) -> None:
        self.batch_size = batching.tokens

    def sample_sizes(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the longest of each sample's lengths, which is what the sample counts for in tokens."""
        return lengths.max(axis=1).astype(np.int64)

    def count_batches(self, total_size: int, max_size: int) -> int:
        if max_size > self.batch_size:
            raise UserError(
                f"train.batch_tokens is {self.batch_size}, and the longest example has {max_size} "
                "tokens. Raise it to at least that."
            )
        # A sample belongs to the batch in which its first token falls, and the last sample is the longest.
        return (total_size - max_size) // self.batch_size + 1

    def cut(self, rows: np.ndarray, sizes: np.ndarray, rng: RandomState) -> list[BatchIndices]:
        order = sizes.argsort(kind="stable")
        sorted_sizes = sizes[order]
        batch_of_sample = (sorted_sizes.cumsum() - sorted_sizes) // self.batch_size  # It goes by the first token.
        boundaries = np.flatnonzero(np.diff(batch_of_sample)) + 1
        return [BatchIndices(batch_rows) for batch_rows in np.split(rows[order], boundaries)]


class _ExampleBatcher(_Batcher):
    """Splits each sample's examples into groups, and gives one group each to the batches that are emptiest so far."""

    def __init__(self, batching: ByExamples) -> None:
        self.batch_size = batching.examples
        self.group_size = min(batching.per_sample, batching.examples)
        self.is_one_example_per_sample = batching.one_each

    def sample_sizes(self, lengths: np.ndarray) -> np.ndarray:
        """Returns how many examples each sample has. Its `lengths` here count its examples of each kind."""
        if self.is_one_example_per_sample:
            return np.ones(len(lengths), np.int64)
        return lengths.sum(axis=1, dtype=np.int64)

    def count_batches(self, total_size: int, max_size: int) -> int:
        # Each group of the largest sample needs a batch of its own.
        return max(_ceil_div(total_size, self.batch_size), _ceil_div(max_size, self.group_size))

    def cut(self, rows: np.ndarray, sizes: np.ndarray, rng: RandomState) -> list[BatchIndices]:
        batch_count = self.count_batches(int(sizes.sum()), int(sizes.max()))
        batch_rows: list[list[int]] = [[] for _ in range(batch_count)]
        batch_groups: list[list[tuple[int, ...]]] = [[] for _ in range(batch_count)]
        # The heap orders batches by (examples so far, tie breaker, index). Its entries are plain tuples for speed.
        # Ties are broken at random, or the same samples would meet in batch after batch.
        heap = [(0, 0.0, index) for index in range(batch_count)]

        for row, size in zip(rows.tolist(), sizes.tolist(), strict=True):
            examples = list(range(size))
            rng.shuffle(examples)
            starts = range(0, size, self.group_size)
            # All are popped before any is pushed back, so that no batch gets two groups of one sample.
            emptiest_batches = [heappop(heap) for _ in starts]
            tie_breakers = rng.random_sample(len(starts)).tolist()
            for start, (batch_examples, _, index), tie in zip(starts, emptiest_batches, tie_breakers, strict=True):
                group = tuple(examples[start : start + self.group_size])
                batch_rows[index].append(row)
                batch_groups[index].append(group)
                heappush(heap, (batch_examples + len(group), tie, index))

        return [BatchIndices(np.array(batch_rows[index]), batch_groups[index]) for index in range(batch_count)]


class _ShardSizes(NamedTuple):
    """Holds, for each shard, the sum and the maximum of the sizes of the samples that an epoch takes from it."""

    totals: np.ndarray
    maxima: np.ndarray


@dataclass(frozen=True)
class _Epoch:
    """Says how an epoch groups the shards into windows."""

    index: int
    windows: list[np.ndarray]
    """The indices of each window's shards."""
    window_starts: list[int]
    """The position in the epoch of each window's first batch, followed by the epoch's number of batches."""


class BatchPlan:
    """Gives the global batch of any step. Steps count from 1, and epochs from 0."""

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
        """Plans batches over a split.

        Args:
            lengths: Each sample's `Sample.lengths`, as [samples, kinds of length], in the order of the shards.
            shard_samples: The number of samples in each shard.
            batching: How samples are grouped into batches.
            window: How many shards are shuffled together. It is raised if they would hold too few batches.
            seed: The recipe's seed.
            left_out: The rows that no batch may have.
            repeats: How often an epoch has each row. With 0.5, an epoch has half of the rows and the next the others.
        """
        self.lengths = lengths
        self.batching = batching
        self.seed = seed
        self._batcher = _TokenBatcher(batching) if isinstance(batching, ByTokens) else _ExampleBatcher(batching)
        self._repeats = None if repeats is None else np.broadcast_to(repeats, len(lengths))

        self._is_used = np.ones(len(lengths), bool) if self._repeats is None else self._repeats > 0
        if left_out is not None:
            self._is_used[left_out] = False
        shards = [slice(start, stop) for start, stop in pairwise([0, *accumulate(shard_samples)])]
        self._shards = [shard for shard in shards if self._is_used[shard].any()]
        self._first_epoch_sizes = self._measure_shards(epoch=0)

        # No batch reaches across windows. So a window must hold several, or a large batch would be cut down to it.
        min_window_size = _MIN_BATCHES_PER_WINDOW * self._batcher.batch_size
        epoch_size = max(1, int(self._first_epoch_sizes.totals.sum()))
        self.window = max(window, _ceil_div(min_window_size * len(self._shards), epoch_size))

        self._steps_before_epoch = [0]  # It is indexed by epoch, and grows as later epochs are asked for.
        # Steps mostly come in order, so the last epoch and the last window that were used are remembered.
        self._epoch = self._plan_epoch(0)
        self._window_index: int | None = None
        self._window_batches: list[BatchIndices] = []

    def batch(self, step: int) -> BatchIndices:
        """Returns the step's global batch."""
        epoch = self.epoch_of(step)
        if epoch != self._epoch.index:
            self._epoch = self._plan_epoch(epoch)
            self._window_index = None

        position = step - 1 - self._steps_before_epoch[epoch]  # It counts the epoch's batches from 0.
        window_index = bisect_right(self._epoch.window_starts, position) - 1
        if window_index != self._window_index:
            self._window_batches = self._cut_window(self._epoch, window_index)
            self._window_index = window_index
        return self._window_batches[position - self._epoch.window_starts[window_index]]

    def steps_in(self, epochs: int) -> int:
        """Returns the number of steps in the first so many epochs."""
        while len(self._steps_before_epoch) <= epochs:
            self._count_next_epoch()
        return self._steps_before_epoch[epochs]

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that the step belongs to."""
        while self._steps_before_epoch[-1] < step:
            self._count_next_epoch()
        # `step - 1` steps come before this one. Its epoch is the last that has at most so many steps before it.
        return bisect_right(self._steps_before_epoch, step - 1) - 1

    def ends_epoch(self, step: int) -> bool:
        return self.epoch_of(step + 1) != self.epoch_of(step)

    def samples_in_first_epoch(self) -> int:
        """Returns the number of samples in the first epoch, counting each as often as it comes."""
        return sum(len(self._rows_in_epoch(shard, 0)) for shard in self._shards)

    def tokens(self, lengths: np.ndarray) -> int:
        """Returns the number of tokens in the samples with these lengths, or 0 if batches are not by tokens."""
        if not isinstance(self.batching, ByTokens):
            return 0
        return int(self._batcher.sample_sizes(lengths).sum())

    def _count_next_epoch(self) -> None:
        """Extends `_steps_before_epoch` by one epoch. An epoch's last window start is its number of batches."""
        epoch = self._plan_epoch(len(self._steps_before_epoch) - 1)
        self._steps_before_epoch.append(self._steps_before_epoch[-1] + epoch.window_starts[-1])

    def _plan_epoch(self, epoch: int) -> _Epoch:
        """Shuffles the shards into windows, and counts each window's batches without cutting them."""
        shard_order = RandomState([self.seed, epoch]).permutation(len(self._shards))
        windows = np.array_split(shard_order, _ceil_div(len(shard_order), self.window))
        # Without `repeats` every epoch has the same rows, so the shards need not be measured again.
        sizes = self._first_epoch_sizes if self._repeats is None else self._measure_shards(epoch)

        window_starts = [0]
        for shard_indices in windows:
            total_size = int(sizes.totals[shard_indices].sum())
            max_size = int(sizes.maxima[shard_indices].max())
            batch_count = self._batcher.count_batches(total_size, max_size) if total_size else 0
            window_starts.append(window_starts[-1] + batch_count)
        return _Epoch(epoch, windows, window_starts)

    def _measure_shards(self, epoch: int) -> _ShardSizes:
        totals = []
        maxima = []
        for shard in self._shards:
            sizes = self._batcher.sample_sizes(self.lengths[self._rows_in_epoch(shard, epoch)])
            totals.append(sizes.sum())
            maxima.append(sizes.max(initial=0))
        return _ShardSizes(np.array(totals), np.array(maxima))

    def _rows_in_epoch(self, shard: slice, epoch: int) -> np.ndarray:
        """Returns the shard's rows, each as often as this epoch has it."""
        rows = shard.start + np.flatnonzero(self._is_used[shard])
        if self._repeats is None:
            return rows

        # A row earns `repeats` every epoch, and comes whenever its total passes a whole number. Each row starts from
        # another offset, so that rows with the same fraction come in different epochs.
        repeats = self._repeats[rows].astype(np.float64)
        offsets = (rows + self.seed) * _GOLDEN_RATIO % 1
        occurrences = np.floor((epoch + 1) * repeats + offsets) - np.floor(epoch * repeats + offsets)
        return np.repeat(rows, occurrences.astype(int))

    def _cut_window(self, epoch: _Epoch, window_index: int) -> list[BatchIndices]:
        """Returns a window's batches, in the order of their steps."""
        rng = RandomState([self.seed, epoch.index, window_index])
        shards = [self._shards[index] for index in epoch.windows[window_index]]
        rows = np.concatenate([self._rows_in_epoch(shard, epoch.index) for shard in shards])
        rows = rng.permutation(rows)
        batches = self._batcher.cut(rows, self._batcher.sample_sizes(self.lengths[rows]), rng)
        return [batches[index] for index in rng.permutation(len(batches))]


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
