"""Lays a batch's sequences out for a model: packed end to end in one row, or padded to a row each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from dkd import api
from dkd.tasks.lm.tokens import predicted

NO_LABEL = -100


class BatchSize(NamedTuple):
    """The sizes in which batches differ. A batch of a fixed shape is padded up to them."""

    sequences: int
    max_length: int
    tokens: int
    labels: int

    @classmethod
    def of(cls, lengths: Sequence[int], labels: int) -> Self:
        return cls(len(lengths), max(lengths), sum(lengths), labels)


class Rows(NamedTuple):
    input_ids: torch.Tensor
    """rows × tokens"""
    label_positions: torch.Tensor
    """In the flattened rows, the token before each one that is predicted, in the order of the records."""
    labels: torch.Tensor
    """The predicted tokens, and then `NO_LABEL` for padding."""
    is_token: torch.Tensor
    """rows × tokens, and false for padding."""
    position_ids: torch.Tensor | None = None
    """In a packed row, each token's position in its sequence."""
    offsets: torch.Tensor | None = None
    """In a packed row, where each sequence starts, and then the row's length."""
    max_length: int = 0
    """No sequence of a packed row is longer."""

    def sequence_lengths(self) -> torch.Tensor:
        """Returns rows × tokens: the length of the sequence that each token is in."""
        if self.offsets is None:
            return self.is_token.sum(dim=1, keepdim=True).expand_as(self.is_token)
        positions = torch.arange(self.is_token.shape[1], dtype=self.offsets.dtype, device=self.offsets.device)
        sequences = torch.searchsorted(self.offsets, positions, right=True) - 1
        return self.offsets.diff()[sequences][None]

    @property
    def token_count(self) -> int:
        return int(self.is_token.count_nonzero())

    @property
    def label_count(self) -> int:
        return int((self.labels != NO_LABEL).count_nonzero())

    def to(self, device: torch.device) -> "Rows":
        return Rows._make(field.to(device) if isinstance(field, torch.Tensor) else field for field in self)


def input_length(token_count: int) -> int:
    """Returns how many of a sequence's tokens the model reads. The last one is only a label."""
    return max(1, token_count - 1)


def make_rows(records: Sequence[api.Record], *, is_packed: bool, size: BatchSize | None = None) -> Rows:
    """Lays the records out, with padding up to the `size` if there is one."""
    lengths = [input_length(len(record["ids"])) for record in records]
    predicted_places = [predicted(record) for record in records]
    size = size or BatchSize.of(lengths, sum(map(len, predicted_places)))
    if is_packed:
        input_ids = np.zeros((1, size.tokens), np.int64)
        starts = np.cumsum([0, *lengths[:-1]])
    else:
        input_ids = np.zeros((size.sequences, size.max_length), np.int64)
        starts = np.arange(len(records)) * size.max_length

    is_token = np.zeros(input_ids.shape, bool)
    label_positions = np.zeros(size.labels, np.int64)
    labels = np.full(size.labels, NO_LABEL, np.int64)
    label_count = 0
    for record, start, length, places in zip(records, starts, lengths, predicted_places, strict=True):
        ids = np.array(record["ids"] or [0], np.int64)
        input_ids.flat[start : start + length] = ids[:length]
        is_token.flat[start : start + length] = True
        label_positions[label_count : label_count + len(places)] = start + places - 1
        labels[label_count : label_count + len(places)] = ids[places]
        label_count += len(places)

    rows = Rows(
        input_ids=torch.from_numpy(input_ids),
        label_positions=torch.from_numpy(label_positions),
        labels=torch.from_numpy(labels),
        is_token=torch.from_numpy(is_token),
    )
    if not is_packed:
        return rows
    position_ids = _position_ids(lengths, size)
    return rows._replace(position_ids=position_ids, offsets=_offsets(lengths, size), max_length=size.max_length)


def _position_ids(lengths: Sequence[int], size: BatchSize) -> torch.Tensor:
    position_ids = np.zeros((1, size.tokens), np.int64)
    position_ids[0, : sum(lengths)] = np.concatenate([np.arange(length) for length in lengths])
    return torch.from_numpy(position_ids)


def _offsets(lengths: Sequence[int], size: BatchSize) -> torch.Tensor:
    """The padding forms sequences too, since a kernel leaves garbage in the tokens that belong to none.

    Empty sequences follow those, so that the number of offsets depends on the `size` alone.
    """
    most_padding_sequences = -(-size.tokens // size.max_length)
    all_lengths = np.full(size.sequences + most_padding_sequences, size.max_length)
    all_lengths[: len(lengths)] = lengths
    offsets = np.minimum(np.cumsum([0, *all_lengths]), size.tokens)
    return torch.from_numpy(offsets.astype(np.int32))


def batches_by_tokens(lengths: Sequence[int], batch_tokens: int, *, is_packed: bool) -> Iterator[list[int]]:
    """Yields the indices of each batch. One has at most `batch_tokens` with its padding, or a single sequence."""
    if not is_packed:
        yield from api.by_length(lengths, batch_tokens)
        return

    batch: list[int] = []
    tokens = 0
    for index, length in enumerate(lengths):
        if batch and tokens + length > batch_tokens:
            yield batch
            batch = []
            tokens = 0
        batch.append(index)
        tokens += length
    if batch:
        yield batch
