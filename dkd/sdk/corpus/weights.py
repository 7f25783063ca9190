"""Mixes several training corpora in chosen proportions. The weights shape the batches, and never the cache."""

from collections.abc import Sequence

import numpy as np


def corpus_repeats(weights: Sequence[float], sizes: Sequence[int]) -> np.ndarray | None:
    """Returns a student spec's `repeats` for corpora that follow each other in the cache, with these many samples."""
    if set(weights) == {1}:
        return None
    return np.repeat(np.array(weights, np.float32), sizes)
