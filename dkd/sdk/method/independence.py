"""Finds loss terms in which an example's value depends on the other examples of its batch.

Ranks and micro-batches each see only a part of a batch, so such a term would change with the layout.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dkd.sdk.models.pretrained import seeded
from dkd.sdk.student import Batch
from dkd.sdk.teacher import Sample
from dkd.torch_internals import tree_leaves

_EXAMPLES = 8
_ROUNDING, _ROUNDING_IN_ONE_SHAPE = 1e-3, 1e-6


def coupled_terms(
    samples: Sequence[Sample],
    collate: Callable[[Sequence[Sample]], Batch],
    losses: Callable[[Batch], dict[str, torch.Tensor]],
) -> list[str]:
    """`losses` gives each term's value for each example, with no dropout."""

    def run(some: Sequence[Sample], seed: int = 0) -> tuple[dict[str, torch.Tensor], list[Any]]:
        random.seed(seed)
        np.random.seed(seed)
        with seeded(seed):
            batch = collate(some)
            return losses(batch), [getattr(leaf, "shape", None) for leaf in tree_leaves(batch)]

    samples, generators = samples[:_EXAMPLES], (random.getstate(), np.random.get_state())
    if len(samples) < 2:
        return []
    try:
        (whole, shapes), (again, _), half = run(samples), run(samples, seed=1), len(samples) // 2
        drawn = [term for term in whole if not _is_close(whole[term], again[term])]
        halves = run(samples[:half])[0], run(samples[half:])[0]
        coupled = [term for term in whole if not _is_close(whole[term], torch.cat([one[term] for one in halves]))]
        coupled = [term for term in coupled if term not in drawn]
        # A term that draws noise or masks draws the same only in a batch of the same shape. So one example is swapped.
        for place in range(1, len(samples)) if drawn else ():
            swapped, new_shapes = run([*samples[:place], samples[0], *samples[place + 1 :]])
            if new_shapes == shapes:
                others = torch.arange(len(samples)) != place
                same = {t for t in drawn if _is_close(whole[t][others], swapped[t][others], _ROUNDING_IN_ONE_SHAPE)}
                return [*coupled, *(term for term in drawn if term not in same)]
        return coupled
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _is_close(one: torch.Tensor, other: torch.Tensor, rounding: float = _ROUNDING) -> bool:
    return torch.allclose(one.float(), other.float(), rtol=rounding, atol=rounding / 100, equal_nan=True)
