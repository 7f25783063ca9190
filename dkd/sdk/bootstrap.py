"""Resamples a score's statistics, for the intervals that end a run and for the tests of `dkd compare`."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from dkd.sdk.metrics import Statistics

# These values are sacreBLEU's, so that the bootstrap samples are the same as sacreBLEU draws.
RESAMPLES = 1000
_BOOTSTRAP_SEED = 12345


def bootstrap_scores(seed_statistics: Sequence[Statistics], resamples: int = RESAMPLES) -> np.ndarray:
    """Returns the mean score of a group's seeds in each bootstrap sample, as [resamples].

    A sample draws units, such as sentences, with replacement. Each unit has one row of statistics. Every call draws the
    same samples, so the scores of two groups are paired.
    """
    rng = np.random.default_rng(_BOOTSTRAP_SEED)
    num_units = len(seed_statistics[0].rows)
    scores = []
    for _ in range(resamples):
        indices = rng.choice(num_units, num_units)
        scores.append(fmean(statistics.reduce(statistics.rows[indices]) for statistics in seed_statistics))
    return np.array(scores)
