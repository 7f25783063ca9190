"""The batch plan has each example once an epoch, in an order that never changes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.errors import UserError
from dkd.sdk.student import ByExamples, ByTokens
from dkd.training.plan import BatchPlan, split_batch


def plan_of(shards, batch_tokens=100, window=2, seed=1):
    """Returns a plan by tokens, over shards with these numbers of samples and random lengths."""
    lengths = np.random.RandomState(0).randint(3, 30, (sum(shards), 2)).astype(np.uint32)
    return BatchPlan(lengths, shards, ByTokens(batch_tokens), window=window, seed=seed)


def rows(plan, step):
    return [sample.row for sample in plan.batch(step)]


plans = st.builds(
    plan_of,
    st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(any),
    st.integers(30, 400),
    st.integers(1, 10),
    st.integers(0, 2**32 - 1),
)


@given(plans)
def test_each_example_comes_once_an_epoch_in_batches_of_the_right_size(plan):
    for epoch in range(3):
        steps = range(plan.steps_in(epoch) + 1, plan.steps_in(epoch + 1) + 1)
        batches = [rows(plan, step) for step in steps]
        assert sorted(np.concatenate(batches)) == list(range(len(plan.lengths)))
        assert [plan.ends_epoch(step) for step in steps] == [False] * (len(steps) - 1) + [True]
        for batch in batches:
            sizes = plan.lengths[batch].max(axis=1)
            assert len(batch) and sizes[:-1].sum() < plan.batching.tokens


def test_a_step_has_the_same_batch_however_it_is_reached():
    in_order = plan_of([50, 7, 31, 40, 12])
    batches = {step: rows(in_order, step) for step in range(1, 200)}
    for step in (199, 1, 120, 57):
        assert rows(plan_of([50, 7, 31, 40, 12]), step) == batches[step]


def test_the_order_is_fixed_for_good():
    """Runs that users have begun depend on it."""
    assert [rows(plan_of([6, 6], batch_tokens=60), step) for step in (1, 2, 9)] == [
        [2, 9, 3, 0, 5],
        [4, 1, 10],
        [7, 8],
    ]


def test_seeds_and_epochs_give_other_orders():
    plan = plan_of([200, 200])
    other_seed = plan_of([200, 200], seed=2)
    first = [rows(plan, step) for step in range(1, 6)]
    assert first != [rows(other_seed, step) for step in range(1, 6)]
    assert first != [rows(plan, plan.steps_in(1) + step) for step in range(1, 6)]


def test_batches_are_of_like_length_and_stay_within_a_window_of_shards():
    plan = plan_of([500] * 6, batch_tokens=400)
    for batch in (np.array(rows(plan, step)) for step in range(1, plan.steps_in(1) + 1)):
        assert np.ptp(plan.lengths[batch].max(axis=1)) <= 6
        assert len(set(batch // 500)) <= 2


def test_a_batch_larger_than_a_window_of_shards_is_still_full():
    plan = plan_of([10] * 400, batch_tokens=2000)
    sizes = [plan.tokens(plan.lengths[plan.batch(step).rows]) for step in range(1, plan.steps_in(1) + 1)]
    assert abs(np.median(sizes) - 2000) < 30


def test_a_batch_smaller_than_an_example_is_refused():
    with pytest.raises(UserError, match="longest example has 29 tokens"):
        plan_of([100], batch_tokens=20)


def grouped_plan(shards, examples=16, per_sample=4, window=2, seed=1):
    """Returns a plan by examples, over shards whose samples each hold up to 15 of them."""
    lengths = np.random.RandomState(0).randint(0, 6, (sum(shards), 3)).astype(np.uint32)
    return BatchPlan(lengths, shards, ByExamples(examples, per_sample), window=window, seed=seed)


@given(
    st.builds(
        grouped_plan,
        st.lists(st.integers(1, 30), min_size=1, max_size=6),
        st.integers(1, 70),
        st.integers(1, 9),
        st.integers(1, 7),
        st.integers(0, 2**32 - 1),
    )
)
def test_samples_with_many_examples_give_each_once_an_epoch_and_few_to_a_batch(plan):
    everything = [(row, example) for row, size in enumerate(plan.lengths.sum(axis=1)) for example in range(size)]
    size = plan.batching.examples
    per_sample = plan.batching.per_sample
    for epoch in range(2):
        batches = [plan.batch(step) for step in range(plan.steps_in(epoch) + 1, plan.steps_in(epoch + 1) + 1)]
        samples = [sample for batch in batches for sample in batch]
        assert sorted((row, example) for row, examples in samples for example in examples) == everything
        for batch in batches:
            assert len({pick.row for pick in batch}) == len(batch) > 0
            assert max(len(pick.examples) for pick in batch) <= per_sample
            assert sum(len(pick.examples) for pick in batch) < size + per_sample


def test_grouped_batches_are_full_and_the_same_however_they_are_reached():
    plan = grouped_plan([100, 100], examples=64)
    batches = [list(plan.batch(step)) for step in range(1, 60)]
    assert all(abs(sum(len(pick.examples) for pick in batch) - 64) <= 4 for batch in batches)
    for step in (59, 3):
        assert list(grouped_plan([100, 100], examples=64).batch(step)) == batches[step - 1]


@given(
    st.one_of(
        st.builds(plan_of, st.lists(st.integers(1, 900), min_size=1, max_size=4), st.integers(30, 50_000)),
        st.builds(grouped_plan, st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(1, 3000)),
    ),
    st.integers(1, 1024) | st.sampled_from([1, 1023, 1024]),
    st.integers(1, 4),
    st.integers(1, 300),
)
def test_up_to_1024_ranks_divide_each_batch_evenly_and_take_the_same_passes(plan, ranks, micro_batches, step):
    batch = plan.batch(step)
    shares = [split_batch(batch, rank, ranks, micro_batches) for rank in range(ranks)]
    assert sorted(pick for share in shares for micro_batch in share for pick in micro_batch) == sorted(batch)
    assert {len(share) for share in shares} == {micro_batches}
    assert np.ptp([sum(map(len, share)) for share in shares]) <= 1


@given(st.lists(st.sampled_from([0, 0.25, 0.5, 1, 2.75]), min_size=30, max_size=30), st.integers(0, 2**32 - 1))
def test_rows_come_as_often_as_their_repeats_say(repeats, seed):
    repeats = np.array([1, *repeats])
    lengths = np.full((31, 2), 9, np.uint32)
    plan = BatchPlan(lengths, [10, 1, 20], ByTokens(40), window=1, seed=seed, repeats=repeats)
    batches = [rows(plan, step) for step in range(1, plan.steps_in(4) + 1)]
    assert all(batches) and np.bincount(np.concatenate(batches), minlength=31).tolist() == (4 * repeats).tolist()
