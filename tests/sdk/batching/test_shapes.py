import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.sdk.batching.shapes import Shapes

SHAPES = st.tuples(st.integers(1, 3000), st.integers(1, 200))


def area(shapes):
    return shapes.prod(axis=1)


def test_batches_of_two_kinds_get_a_shape_each():
    shapes = Shapes.fit([(100, 10), (97, 9), (20, 50), (19, 45)] * 5, area)
    assert [shapes.holding(batch) for batch in ((99, 10), (20, 49))] == [(104, 16), (24, 56)]


@given(st.lists(SHAPES, min_size=1, max_size=60), SHAPES)
def test_six_shapes_hold_all_that_they_were_fitted_to_and_any_other_batch_gets_one_too(batches, other):
    shapes = Shapes.fit(batches, area)
    assert len({shapes.holding(batch) for batch in batches}) <= 6
    for batch in (*batches, other):
        shape = np.array(shapes.holding(batch))
        assert (shape >= batch).all() and not (shape % 8).any()


def test_batches_that_outgrow_the_shapes_share_a_larger_one():
    shapes = Shapes.fit([(100, 30)], area)
    assert {shapes.holding(batch) for batch in [(100, 33), (100, 40), (110, 2), (112, 39)]} == {(112, 40)}


@pytest.mark.parametrize("questions", [4, 32, 256])
@pytest.mark.parametrize("seed", range(3))
def test_an_epoch_that_is_twenty_times_the_sample_has_few_shapes(questions, seed):
    """Questions with a long tail of lengths. The sizes are VQA's: their number, the longest, their tokens and rows."""
    random = np.random.RandomState(seed)
    lengths = random.lognormal(2.3, 0.4, (400_000 // questions, questions)).astype(int) + 2
    counts = questions + random.randint(-2, 3, len(lengths))
    batches = np.stack([counts, lengths.max(axis=1), lengths.sum(axis=1), lengths.sum(axis=1) // 64 + 1], axis=1)
    shapes = Shapes.fit(batches[: len(batches) // 20], lambda s: 36 * s[:, 0] + s[:, 0] * s[:, 1] / 4 + 2 * s[:, 2])
    assert len({shapes.holding(batch) for batch in np.unique(batches, axis=0)}) <= 16
