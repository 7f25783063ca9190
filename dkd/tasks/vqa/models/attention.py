"""Runs the BERT-style attention modules of LXMERT and BLIP on packed tokens.

In both models a `block` has `self`, which holds the query, key and value projections, and `output`, which projects
the result, adds the residual and normalizes.
"""

from typing import Any

import torch

from dkd.api import Packing, multi_head_attention


def attend(
    attention: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_packing: Packing | None = None,
    *,
    is_causal: bool = False,
) -> torch.Tensor:
    """Attends with a stock module's number of heads and its dropout. Every tensor is [sequences, length, width].

    The keys that are padding in `key_packing` get no attention.
    """
    dropout_rate = attention.dropout.p if attention.training else 0
    num_heads = attention.num_attention_heads
    return multi_head_attention(
        query, key, value, num_heads, keys=key_packing, is_causal=is_causal, dropout_rate=dropout_rate
    )


def packed_self_attention(
    block: Any, hidden_states: torch.Tensor, packing: Packing, *, is_causal: bool = False
) -> torch.Tensor:
    """Runs a self-attention block on packed states of shape [tokens, width]. A token sees only its own sequence."""
    query = packing.to_grid(block.self.query(hidden_states))  # [sequences, length, width]
    key = packing.to_grid(block.self.key(hidden_states))
    value = packing.to_grid(block.self.value(hidden_states))

    # Padding follows the real tokens, so causal attention needs no other mask.
    key_packing = None if is_causal else packing
    context = attend(block.self, query, key, value, key_packing, is_causal=is_causal)
    return block.output(packing.from_grid(context), hidden_states)


def dense_self_attention(block: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Runs a self-attention block on states of shape [sequences, length, width] that have no padding."""
    query = block.self.query(hidden_states)
    key = block.self.key(hidden_states)
    value = block.self.value(hidden_states)
    context = attend(block.self, query, key, value)
    return block.output(context, hidden_states)
