"""Pads arrays and sequences with zeros, and groups sequences so that they need little padding."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch


def concatenate_padded(arrays: Sequence[np.ndarray], length: int) -> torch.Tensor:
    """Concatenates arrays along their first axis and appends zeros up to `length`, in a single copy."""
    first_array = arrays[0]
    padded = np.empty((length, *first_array.shape[1:]), first_array.dtype)
    used_length = sum(map(len, arrays))
    np.concatenate(arrays, out=padded[:used_length])
    padded[used_length:] = 0
    return torch.from_numpy(padded)


def pad_sequences(sequences: Sequence[Sequence[int] | np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ids padded with 0, and a mask that is true on real tokens. Both are [sequences, max_length]."""
    lengths = np.array([len(sequence) for sequence in sequences])
    is_token = np.arange(lengths.max()) < lengths[:, None]
    input_ids = np.zeros(is_token.shape, dtype=np.int64)
    input_ids[is_token] = np.concatenate(sequences)
    return torch.from_numpy(input_ids), torch.from_numpy(is_token)


def by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Yields the indices of batches of sequences of similar length, longest first.

    A batch has at most `batch_tokens` tokens when it is padded. A sequence that is longer than that is a batch alone.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(lengths):
        max_length = lengths[longest_first[start]]
        batch_size = max(1, batch_tokens // max_length)
        yield longest_first[start : start + batch_size]
        start += batch_size
