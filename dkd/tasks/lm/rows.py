"""Lays a batch's sequences out for a model: packed end to end in one row, or padded to a row each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from dkd.api import PackedSize, Packer, by_length, concatenate_padded
from dkd.tasks.lm.records import SequenceRecord
from dkd.tasks.lm.tokens import predicted_positions

NO_LABEL = -100


class BatchSize(NamedTuple):
    """Holds the sizes in which batches differ. A batch of a fixed shape is padded up to them."""

    sequences: int
    max_length: int
    tokens: int
    labels: int

    @classmethod
    def of(cls, lengths: Sequence[int], labels: int) -> Self:
        """Returns the smallest size that holds sequences of these lengths."""
        return cls(*PackedSize.of(lengths), labels=labels)


class Rows(NamedTuple):
    """Holds a model's input and its labels. The last three fields are set only for a packed row."""

    input_ids: torch.Tensor
    """[rows, tokens]"""
    label_positions: torch.Tensor
    """[labels]: the index, in the flattened rows, of the token before each label. They are in the records' order."""
    labels: torch.Tensor
    """[labels]: the tokens to predict, and then `NO_LABEL` for padding."""
    is_token: torch.Tensor
    """[rows, tokens]: false on padding."""
    position_ids: torch.Tensor | None = None
    """[1, tokens]: each token's position in its sequence."""
    offsets: torch.Tensor | None = None
    """The index at which each sequence starts, and then the row's length."""
    max_length: int = 0
    """No sequence of the row is longer than this."""

    def sequence_lengths(self) -> torch.Tensor:
        """Returns [rows, tokens]: the length of the sequence that each token is in."""
        if self.offsets is None:  # The rows are not packed, so each is one sequence.
            return self.is_token.sum(dim=1, keepdim=True).expand_as(self.is_token)
        token_indices = torch.arange(self.is_token.shape[1], dtype=self.offsets.dtype, device=self.offsets.device)
        sequence_indices = torch.searchsorted(self.offsets, token_indices, right=True) - 1
        return self.offsets.diff()[sequence_indices][None]

    @property
    def token_count(self) -> int:
        return int(self.is_token.count_nonzero())

    @property
    def label_count(self) -> int:
        return int((self.labels != NO_LABEL).count_nonzero())

    def to(self, device: torch.device) -> "Rows":
        return Rows._make(field.to(device) if isinstance(field, torch.Tensor) else field for field in self)


def input_length(token_count: int) -> int:
    """Returns how many of a sequence's tokens the model reads. The last token is only a label."""
    return max(1, token_count - 1)


def make_rows(records: Sequence[SequenceRecord], *, is_packed: bool, size: BatchSize | None = None) -> Rows:
    """Lays the records out, with padding up to the `size` if there is one.

    With `is_packed` they lie end to end in a single row. Otherwise each gets a padded row.
    """
    # A record with no ids gets one placeholder token, since every sequence needs a length of at least 1.
    sequences = [np.array(record["ids"] or [0], np.int64) for record in records]
    inputs = [ids[: input_length(len(ids))] for ids in sequences]
    lengths = [len(ids) for ids in inputs]
    positions_per_record = [predicted_positions(record) for record in records]
    label_count = sum(map(len, positions_per_record))
    size = size or BatchSize.of(lengths, label_count)

    packer = Packer(lengths, PackedSize(size.sequences, size.max_length, size.tokens))
    packed_ids = concatenate_padded(inputs, size.tokens)
    starts = packer.starts() if is_packed else np.arange(len(records)) * size.max_length

    label_positions = np.zeros(size.labels, np.int64)
    labels = np.full(size.labels, NO_LABEL, np.int64)
    label_offset = 0
    for ids, start, positions in zip(sequences, starts, positions_per_record, strict=True):
        record_labels = slice(label_offset, label_offset + len(positions))
        label_positions[record_labels] = start + positions - 1  # A label is predicted from the token before it.
        labels[record_labels] = ids[positions]
        label_offset = record_labels.stop

    if is_packed:
        return Rows(
            input_ids=packed_ids[None],
            label_positions=torch.from_numpy(label_positions),
            labels=torch.from_numpy(labels),
            is_token=packer.is_real()[None],
            position_ids=packer.position_ids()[None],
            offsets=packer.offsets(),
            max_length=size.max_length,
        )
    packing = packer.packing()
    return Rows(
        input_ids=packing.to_grid(packed_ids),
        label_positions=torch.from_numpy(label_positions),
        labels=torch.from_numpy(labels),
        is_token=packing.is_token,
    )


def batches_by_tokens(lengths: Sequence[int], batch_tokens: int, *, is_packed: bool) -> Iterator[list[int]]:
    """Yields the indices of each batch. A batch has at most `batch_tokens` with its padding, or a single sequence."""
    if not is_packed:
        yield from by_length(lengths, batch_tokens)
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
