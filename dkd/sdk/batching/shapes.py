"""Chooses a few fixed shapes to pad all of a run's batches to, so that `torch.compile` and CUDA graphs can take them.

The shapes are fitted to a sample of the run's own batches, which keeps the padding small for any corpus.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

_MAX_FITTED_SHAPES = 6
"""A run may see more than these: a loss term that turns off doubles them, and batches that outgrow them add a few."""
_MIN_SAVING = 0.02
"""One more shape is worth having only if it saves this fraction of all the work."""
_HEADROOM = 0.015
"""A shape is larger by this fraction than the batches that it was fitted to."""
_SIZE_MULTIPLE = 8
"""Every size is a multiple of this, which tensor cores need."""

Shape = tuple[int, ...]
"""A shape lists the sizes in which a task's batches differ, such as the numbers of sequences and of tokens."""
Cost = Callable[[np.ndarray], np.ndarray]
"""A cost function takes [shapes, sizes], and returns the work of a pass over each shape, in any unit."""


@dataclass(frozen=True, eq=False)
class Shapes:
    """Holds a run's fixed shapes. The engine fits them, and a `PaddingCollator` asks which one holds its batch."""

    table: np.ndarray
    """[shapes, sizes]: the fitted shapes."""
    spreads: np.ndarray
    """[shapes, sizes]: how far each size is above the median of the batches that its shape was fitted to."""
    cost: Cost

    @classmethod
    def fit(cls, needed: Sequence[Shape], cost: Cost) -> Self:
        """Fits a few shapes to some batches, given the smallest shape that holds each batch.

        All the batches start in one group. Each round splits the group whose split saves the most work. In the end,
        each group gets the smallest shape that holds all of its batches.
        """
        sizes = np.array(needed)  # [batches, sizes]
        sizes = _round_up(sizes + np.floor(sizes * _HEADROOM))
        min_saving = _MIN_SAVING * cost(sizes).sum()

        groups = [sizes]
        while len(groups) < _MAX_FITTED_SHAPES:
            splits = [_best_split(group, cost) for group in groups]
            best_index = int(np.argmax([split.saving for split in splits]))
            if splits[best_index].saving < min_saving:
                break
            groups[best_index : best_index + 1] = splits[best_index].groups

        table = np.array([group.max(axis=0) for group in groups])
        medians = np.array([np.median(group, axis=0) for group in groups])
        # `holding` grows a shape by its spreads when a batch outgrows the table, so none of them may be 0.
        spreads = np.maximum(_round_up(table - medians), _SIZE_MULTIPLE)
        return cls(table, spreads, cost)

    def holding(self, needed: Shape) -> Shape:
        """Returns the cheapest shape that is at least as large as `needed` in every size.

        If there is none, all sizes grow together, in steps that double, so that such batches share very few shapes.
        """
        table = self.table
        growth = self.spreads
        while True:
            candidates = table[(table >= needed).all(axis=1)]
            if len(candidates):
                cheapest = candidates[self.cost(candidates).argmin()]
                return tuple(cheapest.tolist())
            table = self.table + growth
            growth = 2 * growth


class _Split(NamedTuple):
    saving: float
    """The work that is saved by giving each of the `groups` a shape of its own."""
    groups: list[np.ndarray]


def _best_split(group: np.ndarray, cost: Cost) -> _Split:
    """Cuts a `group` of [batches, sizes] into small and large batches, along the size that saves the most work."""
    best = _Split(saving=0, groups=[group])
    for sizes in group.T:
        ordered = group[sizes.argsort(kind="stable")]
        # Entry n of these two arrays is for the cut that follows the first n of the ordered batches.
        work_before_cut = _work_of_prefixes(ordered, cost)
        work_after_cut = _work_of_prefixes(ordered[::-1], cost)[::-1]
        work_without_cut = work_before_cut[-1]

        savings = work_without_cut - work_before_cut - work_after_cut
        cut = savings.argmax()
        if savings[cut] > best.saving:
            best = _Split(savings[cut], [ordered[:cut], ordered[cut:]])
    return best


def _work_of_prefixes(batches: np.ndarray, cost: Cost) -> np.ndarray:
    """Returns, for each n from 0, the work of the first n batches if all of them are padded to one shape."""
    # Row i is the smallest shape that holds all the batches up to batch i. The 0 below is for n = 0.
    shared_shapes = np.maximum.accumulate(batches)
    work_per_batch = np.concatenate([[0], cost(shared_shapes)])
    return np.arange(len(batches) + 1) * work_per_batch


def _round_up(sizes: np.ndarray) -> np.ndarray:
    return (np.ceil(sizes / _SIZE_MULTIPLE) * _SIZE_MULTIPLE).astype(np.int64)
