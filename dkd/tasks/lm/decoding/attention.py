"""Attends to a shared prefix and to each sequence's own tokens, in one pass of a model over some new tokens.

All the queries meet the prefix's keys in one matrix product. Each sequence's own keys are gathered from a pool. The two
results are then weighted by their softmax denominators, which gives exactly the attention over both.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dkd.api import attention_with_logsumexp

_POOL_GROWTH = 512
"""A pool grows by a multiple of this many tokens."""
_SHORT_LENGTH = 31
"""Sequences of up to this many tokens are padded to one length. Longer ones are padded to less than twice their own."""


class KeysAndValues(NamedTuple):
    """Holds one layer's keys and values, each as [tokens, key_heads, head_size]."""

    keys: torch.Tensor
    values: torch.Tensor


class Prefix(NamedTuple):
    """Holds the tokens that come before every sequence, and each layer's keys and values for them."""

    token_ids: list[int]
    layers: list[KeysAndValues]


class Chunk(NamedTuple):
    """Holds the next tokens of one sequence."""

    token_ids: list[int]
    slots: list[int]
    """The place in the pool of each of the sequence's tokens after the prefix. The last ones are for `token_ids`."""


@dataclass
class _Grid:
    """Lays out some chunks of similar length as padded rows. Padding repeats a row's last entry."""

    tokens: torch.Tensor
    """[rows, queries]: the index of each query among the pass's tokens."""
    positions: torch.Tensor
    """[rows, queries]: each query's position after the prefix."""
    slots: torch.Tensor
    """[rows, keys]: the slot of each position."""
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)
    """The mask for each sliding window. Layers share them."""

    @classmethod
    def of(cls, chunks: Sequence[Chunk], starts: np.ndarray, device: torch.device) -> Self:
        """`starts` has the index of each chunk's first token among the pass's tokens."""
        query_counts = np.array([len(chunk.token_ids) for chunk in chunks])[:, None]
        key_counts = np.array([len(chunk.slots) for chunk in chunks])[:, None]
        columns = np.minimum(np.arange(query_counts.max()), query_counts - 1)

        slots = np.empty((len(chunks), key_counts.max()), np.int64)
        for row, chunk in zip(slots, chunks, strict=True):
            row[: len(chunk.slots)] = chunk.slots
            row[len(chunk.slots) :] = chunk.slots[-1]
        return cls(
            tokens=torch.from_numpy(starts[:, None] + columns).to(device),
            positions=torch.from_numpy(key_counts - query_counts + columns).to(device),
            slots=torch.from_numpy(slots).to(device),
        )

    def attend(
        self, query: torch.Tensor, pool: KeysAndValues, scale: float | None, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output and the log-sum-exp, as [rows × queries, heads, head_size] and [rows × queries, heads]."""
        if window not in self.masks:
            key_positions = torch.arange(self.slots.shape[1], device=self.slots.device)
            self.masks[window] = _causal_mask(self.positions, key_positions, window, query.dtype)

        output, logsumexp = attention_with_logsumexp(
            _gather(query, self.tokens),
            _gather(pool.keys, self.slots),
            _gather(pool.values, self.slots),
            self.masks[window].to(query.device),
            scale,
        )
        return output.transpose(1, 2).flatten(0, 1), logsumexp.transpose(1, 2).flatten(0, 1)


class ChunkAttention:
    """Is the attention function of every layer for one pass, whose input has the `chunks` end to end.

    It writes the new keys and values into `pool`, which has an entry for each layer, or is empty before the first pass.
    """

    def __init__(
        self, chunks: Sequence[Chunk], prefix: Prefix, pool: list[KeysAndValues], device: torch.device
    ) -> None:
        self.prefix = prefix
        self.pool = pool
        self.layer = 0

        new_slots = []
        positions: list[int] = []
        for chunk in chunks:
            first_position = len(chunk.slots) - len(chunk.token_ids)
            new_slots += chunk.slots[first_position:]
            positions += range(first_position, len(chunk.slots))
        self.slot_count = max(new_slots) + 1
        self.new_slots = torch.tensor(new_slots, device=device)
        self.position_ids = torch.tensor(positions, device=device) + len(prefix.token_ids)
        self.offsets = np.cumsum([0, *(len(chunk.token_ids) for chunk in chunks)])

        self.grids = []
        places = np.empty(len(new_slots), np.int64)
        cell_count = 0
        for indices in _similar_chunks(chunks):
            grid = _Grid.of([chunks[index] for index in indices], self.offsets[indices], device)
            self.grids.append(grid)
            for index in indices:
                tokens = slice(self.offsets[index], self.offsets[index + 1])
                places[tokens] = cell_count + np.arange(tokens.stop - tokens.start)
                cell_count += grid.tokens.shape[1]
        self.places = torch.from_numpy(places).to(device)
        """[tokens]: where each token's output is, among the cells of all the grids."""

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Attends to inputs of [1, heads, tokens, head_size], and returns [1, tokens, heads, head_size]."""
        scale = options.get("scaling")
        window = options.get("sliding_window")
        # Some models rotate their queries and keys in fp32, and leave them so.
        query = query[0].transpose(0, 1).to(value.dtype)
        pool = self._store(key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1))

        results = [grid.attend(query, pool, scale, window) for grid in self.grids]
        places = self.places.to(query.device)
        output = torch.cat([output for output, _ in results]).index_select(0, places)

        if self.prefix.token_ids:
            logsumexp = torch.cat([logsumexp for _, logsumexp in results]).index_select(0, places)
            prefix_output, prefix_logsumexp = self._attend_to_prefix(query, scale, window)
            prefix_share = (prefix_logsumexp - logsumexp).sigmoid()[..., None]
            output = output.float().lerp(prefix_output.float(), prefix_share)
        self.layer += 1
        return output.to(value.dtype)[None]

    def write_to_slots(self, pool: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Writes a row of `states` for each new token into its slot. Returns the pool, which may have had to grow."""
        missing_slots = self.slot_count - len(pool)
        if missing_slots > 0:
            added_slots = math.ceil(missing_slots / _POOL_GROWTH) * _POOL_GROWTH
            pool = torch.cat([pool, states.new_empty(added_slots, *states.shape[1:])])
        return pool.index_copy_(0, self.new_slots.to(pool.device), states)

    def _store(self, key: torch.Tensor, value: torch.Tensor) -> KeysAndValues:
        """Writes the new keys and values, [tokens, key_heads, head_size], into the layer's pool, and returns that."""
        if self.layer == len(self.pool):
            self.pool.append(KeysAndValues(key[:0], value[:0]))

        keys, values = self.pool[self.layer]
        self.pool[self.layer] = KeysAndValues(self.write_to_slots(keys, key), self.write_to_slots(values, value))
        return self.pool[self.layer]

    def _attend_to_prefix(
        self, query: torch.Tensor, scale: float | None, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output and the log-sum-exp, as [tokens, heads, head_size] and [tokens, heads]."""
        keys, values = self.prefix.layers[self.layer]
        mask = None
        if window:
            key_positions = torch.arange(len(keys), device=query.device)[-window:]
            mask = _causal_mask(self.position_ids[None].to(query.device), key_positions, window, query.dtype)
            keys = keys[-window:]
            values = values[-window:]

        query, keys, values = (states.transpose(0, 1)[None] for states in (query, keys, values))
        output, logsumexp = attention_with_logsumexp(query, keys, values, mask, scale)
        return output[0].transpose(0, 1), logsumexp[0].transpose(0, 1)


def _similar_chunks(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Returns the indices of the chunks for each grid. Single new tokens are kept apart from prompts."""
    indices_by_size = defaultdict(list)
    for index, chunk in enumerate(chunks):
        length_class = max(len(chunk.slots), _SHORT_LENGTH).bit_length()
        indices_by_size[len(chunk.token_ids) == 1, length_class].append(index)
    return list(indices_by_size.values())


def _gather(states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Takes `indices` of [rows, length] from [tokens, heads, head_size]. Returns [rows, heads, length, head_size]."""
    rows = states.index_select(0, indices.flatten().to(states.device))
    return rows.view(*indices.shape, *states.shape[1:]).transpose(1, 2)


def _causal_mask(
    query_positions: torch.Tensor, key_positions: torch.Tensor, window: int | None, dtype: torch.dtype
) -> torch.Tensor:
    """Returns [rows, 1, queries, keys], to add to the scores, for positions of [rows, queries] and of [keys]."""
    distances = query_positions[:, None, :, None] - key_positions
    is_hidden = distances < 0
    if window:
        is_hidden |= distances >= window
    # The mask is finite, since a window may hide the whole prefix. Its share of the output is then 0, and not NaN.
    mask = torch.zeros(is_hidden.shape, dtype=dtype, device=is_hidden.device)
    return mask.masked_fill_(is_hidden, torch.finfo(dtype).min)
