"""Gives the scores of the table that ends a run their 95% intervals."""

import math
import warnings
from functools import cached_property
from statistics import NormalDist

import numpy as np

from dkd.reporting.progress import Progress
from dkd.runs.verdict import FEW_EXAMPLES, Score
from dkd.sdk.bootstrap import RESAMPLES, bootstrap_scores
from dkd.sdk.metrics import TableScore

_RESAMPLES_OF_FEW_UNITS = 200
"""The interval of a few units is so wide that more resamples would not change what it says."""
_UPPER_QUANTILE = 0.975


class ResampledScore:
    """One model's score, with its value in each bootstrap sample. Those are paired across models."""

    def __init__(self, table_score: TableScore, examples: int) -> None:
        self.statistics = table_score.statistics
        self.higher_is_better = table_score.higher_is_better
        self.own_examples = table_score.examples
        self.examples = table_score.examples or examples
        self.units = len(self.statistics.rows)
        self.value = self.statistics.value
        self.correct = self._count_correct() if table_score.correct is None else table_score.correct

    def _count_correct(self) -> int | None:
        """Returns the number of right answers, if the score is their percentage."""
        rows = self.statistics.rows
        if rows.size != self.examples or not self.higher_is_better or not np.isin(rows, (0, 1)).all():
            return None
        return int(rows.sum()) if math.isclose(self.value, 100 * rows.mean()) else None

    @cached_property
    def samples(self) -> np.ndarray | None:
        if self.units < 2:
            return None
        resamples = _RESAMPLES_OF_FEW_UNITS if self.units < FEW_EXAMPLES else RESAMPLES
        # A score such as a correlation has no value on a sample whose units are all alike.
        try:
            with warnings.catch_warnings(action="ignore"), Progress.expected():
                return bootstrap_scores([self.statistics], resamples)
        except (ArithmeticError, ValueError):
            return None

    def score(self) -> Score:
        interval = None if self.samples is None else percentile_interval(self.samples, self.units)
        if self.correct is not None:
            # Resampling 3 right answers of 3 would give no width at all. But examples that share a unit, such as an
            # image's questions, are not independent as Wilson's interval assumes. So then the wider ends stand.
            low, high = wilson_interval(self.correct, self.examples)
            if interval and self.units != self.examples:
                low = min(low, interval[0])
                high = max(high, interval[1])
            interval = (low, high)

        if not interval:
            return Score(value=self.value, examples=self.own_examples)
        low, high = interval
        return Score(
            value=self.value,
            low=min(low, self.value),
            high=max(high, self.value),
            correct=self.correct,
            examples=self.own_examples,
        )

    def interval_of_difference(self, other: "ResampledScore") -> tuple[float, float] | None:
        """Returns the paired interval of this score minus another model's."""
        if self.samples is None or other.samples is None or self.units != other.units:
            return None
        return percentile_interval(self.samples - other.samples, self.units)


def percentile_interval(samples: np.ndarray, units: int) -> tuple[float, float] | None:
    """Returns the bootstrap's percentile interval, widened for few units as Student's t widens a normal one."""
    from scipy.special import stdtrit  # It is slow to import, and needed only here.

    finite_samples = samples[np.isfinite(samples)]
    if len(finite_samples) < len(samples) / 2:
        return None
    deviations = math.sqrt(units / (units - 1)) * stdtrit(units - 1, _UPPER_QUANTILE)
    tail = NormalDist().cdf(-deviations)
    low, high = np.quantile(finite_samples, [tail, 1 - tail])
    return float(low), float(high)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Returns Wilson's interval for the percentage of right answers."""
    z = NormalDist().inv_cdf(_UPPER_QUANTILE)
    centre = (correct + z**2 / 2) / (total + z**2)
    margin = z * math.sqrt(correct * (total - correct) / total + z**2 / 4) / (total + z**2)
    return 100 * max(centre - margin, 0), 100 * min(centre + margin, 1)
