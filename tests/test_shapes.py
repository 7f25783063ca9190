import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dkd.shapes import Shapes, extended, joined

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
    assert {shapes.holding((100, length)) for length in range(33, 41)} == {(104, 40)}


def test_arrays_are_filled_up_with_zeros():
    assert joined([np.ones((1, 2), int), np.full((1, 2), 2)], 3).tolist() == [[1, 1], [2, 2], [0, 0]]
    assert extended(np.array([5]), 2).tolist() == [5, 0]
