"""Applies LongRoPE, as Phi-3 has it, to each sequence of a batch by its own length.

Such a model has one set of frequencies for sequences up to a threshold, and another for longer sequences.
`transformers` chooses for the whole batch, so one long sequence would change all the others.
"""

from typing import Any

import torch
from torch import nn


def long_rope_threshold(config: Any) -> int | None:
    """Returns the greatest length that gets the short frequencies, or None for a model without LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # Some models have an entry for each type of layer.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


class RotaryBySequence(nn.Module):
    """Wraps a stock rotary embedding, and gives each token the frequencies that its sequence would get alone."""

    def __init__(self, stock: nn.Module, threshold: int) -> None:
        super().__init__()
        self.stock = stock
        self.threshold = threshold
        self.sequence_lengths: torch.Tensor | None = None
        """[rows, tokens]: the length of each token's sequence. While it is None, the stock module chooses."""

    def forward(self, hidden_states: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Returns the tables of cosines and sines, each as [rows, tokens, head_size]."""
        if self.sequence_lengths is None:
            return self.stock(hidden_states, position_ids, *args, **kwargs)

        # The stock module chooses by the largest position. Clamping forces the short frequencies, and one more position
        # at the threshold forces the long frequencies.
        short_position_ids = position_ids.clamp(max=self.threshold - 1)
        long_position_ids = nn.functional.pad(position_ids, (0, 1), value=self.threshold)
        short_tables = self.stock(hidden_states, short_position_ids, *args, **kwargs)
        long_tables = self.stock(hidden_states, long_position_ids, *args, **kwargs)

        is_long = (self.sequence_lengths > self.threshold).to(hidden_states.device)[..., None]  # [rows, tokens, 1]
        tables = []
        for long_table, short_table in zip(long_tables, short_tables, strict=True):
            # The slice drops the position that was added to force the long frequencies.
            tables.append(torch.where(is_long, long_table[..., :-1, :], short_table))
        return tuple(tables)
