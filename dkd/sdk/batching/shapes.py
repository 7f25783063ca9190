"""A few fixed shapes that all of a run's batches are padded to, so that `torch.compile` and CUDA graphs can take them.

The shapes are fitted to a sample of the run's own batches, which keeps the padding small for any corpus.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

_MOST_FITTED = 6  # A loss term that turns off doubles them, and batches that outgrow them add a few.
_LEAST_SAVING = 0.02  # Of all the work, for one more shape.
_HEADROOM = 0.015
_MULTIPLE = 8  # Tensor cores need it.

Shape = tuple[int, ...]
"""The sizes in which a task's batches differ."""
Cost = Callable[[np.ndarray], np.ndarray]
"""shapes × sizes → shapes: the work of a pass over each, in any unit."""


@dataclass(frozen=True, eq=False)
class Shapes:
    table: np.ndarray
    """shapes × sizes"""
    spreads: np.ndarray
    """The same: how far each size is above the median of the batches that its shape was fitted to."""
    cost: Cost

    @classmethod
    def fit(cls, needed: Sequence[Shape], cost: Cost) -> Self:
        """Splits the batches into groups, each time where that saves the most work. A group's shape holds all of it."""
        sizes = np.array(needed)
        groups = [_rounded_up(sizes + np.floor(sizes * _HEADROOM))]
        least = _LEAST_SAVING * cost(groups[0]).sum()
        while len(groups) < _MOST_FITTED:
            splits = [_best_split(group, cost) for group in groups]
            best = max(range(len(groups)), key=lambda number: splits[number][0])
            if splits[best][0] < least:
                break
            groups[best : best + 1] = splits[best][1]
        table = np.array([group.max(axis=0) for group in groups])
        spreads = table - np.array([np.median(group, axis=0) for group in groups])
        return cls(table, np.maximum(_rounded_up(spreads), _MULTIPLE), cost)

    def holding(self, needed: Shape) -> Shape:
        """The cheapest shape that holds a batch.

        If none does, all sizes grow together, in steps that double, so that such batches share very few shapes.
        """
        table, growth = self.table, self.spreads
        while not (holds := (table >= needed).all(axis=1)).any():
            table, growth = self.table + growth, 2 * growth
        return tuple(table[holds][self.cost(table[holds]).argmin()].tolist())


def _rounded_up(sizes: np.ndarray) -> np.ndarray:
    return (np.ceil(sizes / _MULTIPLE) * _MULTIPLE).astype(np.int64)


def _best_split(group: np.ndarray, cost: Cost) -> tuple[float, list[np.ndarray]]:
    """The work that is saved by the best cut along any one size, and the two halves."""
    best: tuple[float, list[np.ndarray]] = (0, [group])
    for size in group.T:
        ordered, counts = group[size.argsort(kind="stable")], np.arange(len(group) + 1)
        # The work of the first n batches, and of the last n, in one shape.
        first, last = (counts * np.r_[0, cost(np.maximum.accumulate(way))] for way in (ordered, ordered[::-1]))
        saved = first[-1] - first - last[::-1]
        if saved[cut := saved.argmax()] > best[0]:
            best = saved[cut], [ordered[:cut], ordered[cut:]]
    return best


def extended(array: np.ndarray, length: int) -> np.ndarray:
    """With zeros after it, up to this length."""
    return array if len(array) == length else joined([array], length)


def joined(arrays: Sequence[np.ndarray], length: int) -> np.ndarray:
    """End to end, and then zeros up to this length, in one copy."""
    whole, used = np.empty((length, *arrays[0].shape[1:]), arrays[0].dtype), sum(map(len, arrays))
    np.concatenate(arrays, out=whole[:used])
    whole[used:] = 0
    return whole


def pad(sentences: Sequence[Sequence[int] | np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, padded with 0, and a mask that is true on real tokens."""
    lengths = np.array([len(sentence) for sentence in sentences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.concatenate(sentences)
    return torch.from_numpy(ids), torch.from_numpy(mask)


def by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Groups of sentences of similar length, each within `batch_tokens` when padded, or a sentence alone."""
    longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    start = 0
    while start < len(lengths):
        size = max(1, batch_tokens // lengths[longest_first[start]])
        yield longest_first[start : start + size]
        start += size
