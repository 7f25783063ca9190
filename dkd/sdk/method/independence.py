"""Finds loss terms in which an example's value depends on the other examples of its batch.

Ranks and micro-batches each see only a part of a batch, so such a term would change with their number.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd.sdk.models.initialization import fixed_seed
from dkd.sdk.student import Batch
from dkd.sdk.teacher import Sample
from dkd.torch_internals import tree_leaves

_EXAMPLES_TO_TRY = 8
_TOLERANCE = 1e-3
"""How far rounding may move a loss between batches of different shapes."""
_SAME_SHAPE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class _Trial:
    """The result of computing the losses of one batch."""

    losses: dict[str, torch.Tensor]
    """Each term's value for each example."""
    shapes: list[Any]
    """The shape of each of the batch's tensors."""


def coupled_terms(
    samples: Sequence[Sample],
    collate: Callable[[Sequence[Sample]], Batch],
    compute_losses: Callable[[Batch], dict[str, torch.Tensor]],
) -> list[str]:
    """Returns the loss terms in which an example's value depends on the other examples of its batch.

    `compute_losses` must return each term's value for each example, with dropout turned off.
    """
    samples = samples[:_EXAMPLES_TO_TRY]
    if len(samples) < 2:
        return []

    def try_batch(batch_samples: Sequence[Sample], seed: int = 0) -> _Trial:
        with _all_generators_seeded(seed):
            batch = collate(batch_samples)
            losses = compute_losses(batch)
        return _Trial(losses, [getattr(leaf, "shape", None) for leaf in tree_leaves(batch)])

    whole_batch = try_batch(samples)
    # A term that changes with the seed alone is random, and needs the second test below.
    reseeded = try_batch(samples, seed=1)
    middle = len(samples) // 2
    first_half = try_batch(samples[:middle])
    second_half = try_batch(samples[middle:])

    # A deterministic term must give the same values when the batch is cut in two.
    dependent_terms = []
    random_terms = []
    for term, values in whole_batch.losses.items():
        values_from_halves = torch.cat([first_half.losses[term], second_half.losses[term]])
        if not _is_close(values, reseeded.losses[term], _TOLERANCE):
            random_terms.append(term)
        elif not _is_close(values, values_from_halves, _TOLERANCE):
            dependent_terms.append(term)
    if not random_terms:
        return dependent_terms

    # A term that draws noise or masks repeats its draws only in a batch of the same shape. So one example is replaced
    # by a copy of the first, and the values of the others must stay as they were.
    for index in range(1, len(samples)):
        swapped = try_batch([*samples[:index], samples[0], *samples[index + 1 :]])
        if swapped.shapes != whole_batch.shapes:
            continue
        # One swap that keeps the batch's shapes is enough, so the loop ends after this one.
        is_unchanged = torch.arange(len(samples)) != index
        for term in random_terms:
            before = whole_batch.losses[term][is_unchanged]
            after = swapped.losses[term][is_unchanged]
            if not _is_close(before, after, _SAME_SHAPE_TOLERANCE):
                dependent_terms.append(term)
        break
    return dependent_terms


@contextmanager
def _all_generators_seeded(seed: int) -> Iterator[None]:
    """Seeds the generators of Python, NumPy and torch, any of which a method may use, and restores them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with fixed_seed(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _is_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return torch.allclose(first.float(), second.float(), rtol=tolerance, atol=tolerance / 100, equal_nan=True)
