"""Tokens packed end to end, so that no linear layer works on padding. Only attention sees them in a padded grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from dkd.dropout import dropout


class Packing(NamedTuple):
    """Worked out by the loader, since a GPU would have to be waited for."""

    mask: torch.Tensor
    """sentences × the longest's tokens: the grid, true on real tokens."""
    places: torch.Tensor
    """Each token's place in the flattened grid."""
    padding: torch.Tensor
    """The other places."""
    tokens: torch.Tensor
    """The token at each place of the flattened grid; for padding, the one before."""
    filler: torch.Tensor
    """Rows after the last token, which round their number up. No token reads them, so they get no gradient."""

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, multiple: int = 1) -> Self:
        mask = np.arange(np.max(lengths)) < np.array(lengths)[:, None]
        count = mask.sum()
        filler = np.arange(count, count + -count % multiple)
        places = np.pad(np.flatnonzero(mask), (0, len(filler)))
        arrays = mask, places, np.flatnonzero(~mask), np.maximum(mask.cumsum() - 1, 0), filler
        return cls(*map(torch.from_numpy, arrays))

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        return Packing._make(tensor.to(device, non_blocking=non_blocking) for tensor in self)

    @property
    def real(self) -> int:
        """The number of tokens."""
        return len(self.places) - len(self.filler)

    @property
    def positions(self) -> torch.Tensor:
        """Each token's in its sentence, from 0."""
        return self.places % self.mask.shape[1]

    @property
    def firsts(self) -> torch.Tensor:
        """Each sentence's first token."""
        return self.tokens[:: self.mask.shape[1]]

    def spread(self, packed: torch.Tensor) -> torch.Tensor:
        """tokens × width → sentences × tokens × width, with zeros for padding"""
        filler = self.filler if len(self.filler) else None
        return _Move.apply(packed, self.tokens, self.padding, self.places, filler).unflatten(0, self.mask.shape)

    def gather(self, grid: torch.Tensor) -> torch.Tensor:
        """The inverse of `spread`."""
        return _Move.apply(grid.flatten(0, 1), self.places, None, self.tokens, self.padding)


class _Move(torch.autograd.Function):
    """Takes rows, and zeroes some. Its gradient is the move back, where autograd would add rows into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, taken: torch.Tensor, zeroed: Any, back: Any, zeroed_back: Any) -> Any:
        ctx.save_for_backward(back, zeroed_back)
        return _take(rows, taken, zeroed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _take(gradient, *ctx.saved_tensors), None, None, None, None


def _take(rows: torch.Tensor, taken: torch.Tensor, zeroed: torch.Tensor | None) -> torch.Tensor:
    rows = rows.index_select(0, taken)
    return rows if zeroed is None else rows.index_fill_(0, zeroed, 0)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    heads: int,
    *,
    keys: Packing | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0,
) -> torch.Tensor:
    """From and to sentences × tokens × width. The padding of `keys` gets no attention."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    mask = keys.mask[:, None, None] if keys else None
    kernel = _by_products if query.is_cpu else scaled_dot_product_attention
    return kernel(query, key, value, mask, dropout_rate, is_causal).transpose(1, 2).flatten(2)


def _by_products(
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
