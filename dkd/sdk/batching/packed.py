"""Packs a batch's sequences end to end, so that no linear layer spends work on padding.

Only attention has to tell the sequences apart. A `Packer` supplies what either way of doing that needs: the offsets for
a variable-length kernel, which suits long sequences, or a `Packing` that moves short ones to a padded grid and back.

In a batch of a fixed shape, filler tokens follow the real tokens, and filler sequences follow the real sequences. No
real token attends to a filler, so fillers get no gradient.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dkd.sdk.batching.padding import concatenate_padded


class PackedSize(NamedTuple):
    """Holds the three sizes in which packed batches differ."""

    sequences: int
    max_length: int
    tokens: int

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray) -> Self:
        """Returns the smallest size that holds sequences of these lengths."""
        return cls(sequences=len(lengths), max_length=int(np.max(lengths)), tokens=int(np.sum(lengths)))


class Packer:
    """Lays sequences of the given lengths end to end, followed by filler up to `size` if one is given.

    It works on the host, in a collator, because working out these indices on a GPU would mean waiting for the GPU.
    """

    def __init__(self, lengths: Sequence[int] | np.ndarray, size: PackedSize | None = None) -> None:
        self.lengths = np.asarray(lengths)
        self.size = size or PackedSize.of(lengths)
        self._may_have_filler = size is not None

    def pack(self, sequences: Iterable[Iterable[int]]) -> torch.Tensor:
        """Returns the sequences' integers, such as token ids, as one tensor of shape [tokens]. Filler is 0."""
        values = np.fromiter(chain.from_iterable(sequences), np.int64)
        return concatenate_padded([values], self.size.tokens)

    def starts(self) -> np.ndarray:
        """Returns the index of each real sequence's first token."""
        return self.lengths.cumsum() - self.lengths

    def is_real(self) -> torch.Tensor:
        """Returns a mask of shape [tokens] that is false on filler."""
        return torch.arange(self.size.tokens) < int(self.lengths.sum())

    def position_ids(self) -> torch.Tensor:
        """Returns each token's position in its sequence, counted from 0. Filler is at position 0."""
        positions = np.arange(self.lengths.sum()) - self.starts().repeat(self.lengths)
        return concatenate_padded([positions], self.size.tokens)

    def offsets(self) -> torch.Tensor:
        """Returns a variable-length kernel's `cu_seqlens`: where each sequence starts, and then the number of tokens.

        The filler tokens form sequences too, because a kernel leaves garbage in tokens that belong to no sequence.
        Empty sequences follow them, so that the number of offsets depends on the size alone.
        """
        size = self.size
        max_filler_sequences = math.ceil(size.tokens / size.max_length)
        lengths = np.full(size.sequences + max_filler_sequences, size.max_length)
        lengths[: len(self.lengths)] = self.lengths

        # Capping the offsets cuts the last filler sequence short, and leaves any after it empty.
        offsets = np.minimum(np.cumsum([0, *lengths]), size.tokens)
        return torch.from_numpy(offsets.astype(np.int32))

    def packing(self) -> "Packing":
        """Returns the indices that move these tokens to a padded grid and back."""
        real_sequence_count = len(self.lengths)
        is_token = np.zeros((self.size.sequences, self.size.max_length), bool)
        is_token[:real_sequence_count] = np.arange(self.size.max_length) < self.lengths[:, None]

        # A filler sequence may attend to all its cells, because a softmax over no keys would give NaN.
        attention_mask = is_token.copy()
        attention_mask[real_sequence_count:] = True

        return Packing(
            attention_mask=torch.from_numpy(attention_mask),
            is_token=torch.from_numpy(is_token),
            grid_indices=concatenate_padded([np.flatnonzero(is_token)], self.size.tokens),
            token_indices=torch.from_numpy(np.maximum(is_token.cumsum() - 1, 0)),
            is_real=self.is_real() if self._may_have_filler else None,
        )


class Packing(NamedTuple):
    """Moves packed tokens to a padded grid of [sequences, max_length], for attention, and back again."""

    attention_mask: torch.Tensor
    """[sequences, max_length]: the keys that attention may use. A filler sequence uses all its keys, to avoid NaN."""
    is_token: torch.Tensor
    """[sequences, max_length]: true where the grid holds a real token."""
    grid_indices: torch.Tensor
    """[tokens]: each packed token's index in the flattened grid."""
    token_indices: torch.Tensor
    """[sequences × max_length]: the packed token in each cell of the grid. Padding repeats the token before it."""
    is_real: torch.Tensor | None
    """[tokens]: false on filler. It is None if no size was asked for, since there is no filler then."""

    @staticmethod
    def of(lengths: Sequence[int] | np.ndarray, size: PackedSize | None = None) -> "Packing":
        """Returns the packing of sequences of these lengths, with filler up to `size` if one is given."""
        return Packer(lengths, size).packing()

    def to(self, device: torch.device) -> "Packing":
        return Packing._make(None if tensor is None else tensor.to(device) for tensor in self)

    @property
    def token_count(self) -> int:
        """Counts the real tokens. On a GPU this waits for the device."""
        return int(self.is_token.count_nonzero())

    @property
    def sequence_count(self) -> int:
        """Counts the real sequences. On a GPU this waits for the device."""
        return int(self.is_token[:, 0].count_nonzero())

    @property
    def position_ids(self) -> torch.Tensor:
        """Returns each packed token's position in its sequence, counted from 0."""
        return self.grid_indices % self.is_token.shape[1]

    @property
    def first_token_indices(self) -> torch.Tensor:
        """Returns the index of each sequence's first token among the packed tokens."""
        return self.token_indices.view(self.is_token.shape)[:, 0]

    def to_grid(self, packed: torch.Tensor) -> torch.Tensor:
        """Turns [tokens, width] into [sequences, max_length, width], with zeros for padding."""
        cells = _MoveRows.apply(packed, self.token_indices, self.is_token.flatten(), self.grid_indices, self.is_real)
        return cells.unflatten(0, self.is_token.shape)

    def from_grid(self, grid: torch.Tensor) -> torch.Tensor:
        """Turns [sequences, max_length, width] into [tokens, width], which undoes `to_grid`."""
        return _MoveRows.apply(grid.flatten(0, 1), self.grid_indices, None, self.token_indices, self.is_token.flatten())


class _MoveRows(torch.autograd.Function):
    """Selects rows by index. Its gradient is the inverse selection, which is faster than autograd's `index_add`."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        indices: torch.Tensor,
        mask: torch.Tensor | None,
        inverse_indices: torch.Tensor,
        inverse_mask: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns `rows[indices]`, with zeros where `mask` is false.

        `inverse_indices` and `inverse_mask` describe the opposite move, which the backward pass makes.
        """
        ctx.save_for_backward(inverse_indices, inverse_mask)
        return _select_rows(rows, indices, mask)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inverse_indices, inverse_mask = ctx.saved_tensors
        return _select_rows(grad_output, inverse_indices, inverse_mask), None, None, None, None


def _select_rows(rows: torch.Tensor, indices: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Returns `rows[indices]`, with zeros where the `mask` is false."""
    selected = rows.index_select(0, indices)
    if mask is None:
        return selected

    if selected.ndim > 1:
        mask = mask[:, None]
    # Masking in place saves a copy. The compiler needs no such help, since it fuses the two steps.
    if torch.compiler.is_compiling():
        return selected * mask
    return selected.mul_(mask)
