"""Tokens packed end to end, so that no linear layer works on padding. Only attention sees them in a padded grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from dkd.sdk.batching.shapes import extended
from dkd.sdk.nn.dropout import dropout


class PackedSize(NamedTuple):
    sentences: int
    length: int
    """Of the grid's rows."""
    rows: int
    """Of the packed tokens."""

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray) -> Self:
        return cls(len(lengths), int(np.max(lengths)), int(np.sum(lengths)))


class Packing(NamedTuple):
    """Worked out by the loader, since a GPU would have to be waited for.

    In a batch of a fixed shape, filler sentences follow the real ones in the grid, and filler rows follow the packed
    tokens. No real token reads either, so they get no gradient.
    """

    mask: torch.Tensor
    """sentences × length: the keys that attention may use. A filler sentence has all, since none would give NaN."""
    is_token: torch.Tensor
    """sentences × length: the grid, true on real tokens."""
    places: torch.Tensor
    """Each row's place in the flattened grid."""
    tokens: torch.Tensor
    """The row at each place of the flattened grid; for padding, the one before."""
    is_real: torch.Tensor | None
    """For each row, false if it is filler. None where no size was asked for."""

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, size: PackedSize | None = None) -> Self:
        sentences, length, rows = size or PackedSize.of(lengths)
        is_token = np.arange(length) < extended(np.asarray(lengths), sentences)[:, None]
        mask = is_token.copy()
        mask[len(lengths) :] = True
        places = np.flatnonzero(is_token)
        arrays = mask, is_token, extended(places, rows), np.maximum(is_token.cumsum() - 1, 0)
        return cls._make([*map(torch.from_numpy, arrays), torch.arange(rows) < len(places) if size else None])

    def to(self, device: torch.device) -> "Packing":
        return Packing._make(None if tensor is None else tensor.to(device) for tensor in self)

    @property
    def real(self) -> int:
        """The number of tokens. On a GPU this waits for the device, like `real_sentences`."""
        return int(self.is_token.count_nonzero())

    @property
    def real_sentences(self) -> int:
        return int(self.is_token[:, 0].count_nonzero())

    @property
    def positions(self) -> torch.Tensor:
        """Each token's in its sentence, from 0."""
        return self.places % self.mask.shape[1]

    @property
    def firsts(self) -> torch.Tensor:
        """Each sentence's first token."""
        return self.tokens.view(self.mask.shape)[:, 0]

    def spread(self, packed: torch.Tensor) -> torch.Tensor:
        """tokens × width → sentences × tokens × width, with zeros for padding"""
        grid = _Move.apply(packed, self.tokens, self.is_token.flatten(), self.places, self.is_real)
        return grid.unflatten(0, self.mask.shape)

    def gather(self, grid: torch.Tensor) -> torch.Tensor:
        """The inverse of `spread`."""
        return _Move.apply(grid.flatten(0, 1), self.places, None, self.tokens, self.is_token.flatten())


class _Move(torch.autograd.Function):
    """Takes rows, and zeroes those that are not kept. Its gradient is the move back, where autograd would add rows."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, taken: torch.Tensor, kept: Any, back: Any, kept_back: Any) -> Any:
        ctx.save_for_backward(back, kept_back)
        return _take(rows, taken, kept)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _take(gradient, *ctx.saved_tensors), None, None, None, None


def _take(rows: torch.Tensor, taken: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
    rows = rows.index_select(0, taken)
    if kept is None:
        return rows
    kept = kept[:, None] if rows.ndim > 1 else kept
    return rows * kept if torch.compiler.is_compiling() else rows.mul_(kept)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    heads: int,
    *,
    keys: Packing | torch.Tensor | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0,
) -> torch.Tensor:
    """From and to sentences × tokens × width. The padding of `keys`, a packing or its mask, gets no attention."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    mask = None if keys is None else (keys.mask if isinstance(keys, Packing) else keys)[:, None, None]
    kernel = _attention_by_matmul if query.is_cpu else scaled_dot_product_attention
    return kernel(query, key, value, mask, dropout_rate, is_causal).transpose(1, 2).flatten(2)


def _attention_by_matmul(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, rate: float, is_causal: bool
) -> torch.Tensor:
    """The CPU's fused kernel has no dropout, and a slow backward pass in 16 bits."""
    if is_causal:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    scores, scale = query.contiguous() @ key.contiguous().mT, query.shape[3] ** -0.5
    if mask is None:
        scores = scores * scale
    else:
        scores = torch.add(torch.where(mask, 0, -torch.inf).to(scores.dtype), scores, alpha=scale)
    return dropout(scores.softmax(dim=3), rate) @ value
