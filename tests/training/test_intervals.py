"""The intervals of the table that ends a run, against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from dkd.sdk.metrics import Statistics, TableScore
from dkd.training.intervals import ResampledScore


def resampled(values):
    rows = np.array(values, float)[:, None]
    return ResampledScore(TableScore(Statistics(rows, lambda rows: 100 * rows.mean(), data="")), len(rows))


@pytest.mark.parametrize(("correct", "total"), [(0, 1), (2, 3), (3, 3), (10, 40), (450, 500)])
def test_a_share_of_right_answers_has_wilsons_interval(correct, total):
    score = resampled([1] * correct + [0] * (total - correct)).score()
    low, high = stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert (score.correct, score.low, score.high) == (correct, pytest.approx(100 * low), pytest.approx(100 * high))


def test_a_mean_and_a_paired_difference_have_about_students_intervals():
    rng = np.random.default_rng(0)
    first = rng.random(200)
    second = first + rng.normal(0.01, 0.02, 200)
    score = resampled(first).score()
    assert [score.low, score.high] == pytest.approx(stats.ttest_1samp(100 * first, 0).confidence_interval(), abs=0.6)

    difference = resampled(second).interval_of_difference(resampled(first))
    assert difference == pytest.approx(stats.ttest_rel(100 * second, 100 * first).confidence_interval(), abs=0.05)


def test_one_unit_has_no_interval():
    assert resampled([0.5]).score().low is None
