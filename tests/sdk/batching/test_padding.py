import numpy as np

from dkd.sdk.batching.padding import by_length, concatenate_padded, pad_sequences


def test_arrays_are_filled_up_with_zeros():
    assert concatenate_padded([np.ones((1, 2), int), np.full((1, 2), 2)], 3).tolist() == [[1, 1], [2, 2], [0, 0]]
    assert concatenate_padded([np.array([5])], 2).tolist() == [5, 0]


def test_sequences_are_padded_to_the_longest():
    input_ids, is_token = pad_sequences([[4], [5, 6]])
    assert input_ids.tolist() == [[4, 0], [5, 6]]
    assert is_token.tolist() == [[True, False], [True, True]]


def test_batches_by_length_fit_when_padded_and_a_long_sequence_is_alone():
    assert list(by_length([2, 9, 3, 1, 3], batch_tokens=6)) == [[1], [2, 4], [0, 3]]
