"""LongRoPE, as in Phi-3, for a batch of sequences.

Such a model has one set of frequencies for sequences up to a threshold, and another for longer ones. `transformers`
chooses for the whole batch, so one long sequence would change all the others.
"""

from typing import Any

import torch
from torch import nn


def long_rope_threshold(config: Any) -> int | None:
    """Returns the longest sequence that gets the short frequencies, or None for a model without LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # Some models have an entry for each type of layer.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


class RotaryBySequence(nn.Module):
    def __init__(self, stock: nn.Module, threshold: int) -> None:
        super().__init__()
        self.stock = stock
        self.threshold = threshold
        self.sequence_lengths: torch.Tensor | None = None
        """rows × tokens: the length of each token's sequence. While it is None, the stock module chooses."""

    def forward(self, states: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.sequence_lengths is None:
            return self.stock(states, position_ids, *args, **kwargs)

        below = position_ids.clamp(max=self.threshold - 1)
        beyond = nn.functional.pad(position_ids, (0, 1), value=self.threshold)
        short_tables = self.stock(states, below, *args, **kwargs)
        long_tables = self.stock(states, beyond, *args, **kwargs)

        is_long = (self.sequence_lengths > self.threshold).to(states.device)[..., None]
        tables = zip(long_tables, short_tables, strict=True)
        return tuple(torch.where(is_long, long[..., :-1, :], short) for long, short in tables)
