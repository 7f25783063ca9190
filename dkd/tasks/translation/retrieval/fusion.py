"""The gated attention that joins retrieved features to the encoder's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from dkd.sdk.nn.attention import multi_head_attention
from dkd.tasks.translation.recipe import Retrieval

Slots = tuple[np.ndarray, np.ndarray]
"""A sentence's: slots × features, and slots × tokens, true on the tokens of each slot's phrase."""


class Memory(NamedTuple):
    features: torch.Tensor
    """sentences × slots × features"""
    is_slot: torch.Tensor
    """sentences × slots, false on padding."""
    in_phrase: torch.Tensor
    """sentences × slots × tokens"""

    @classmethod
    def of(cls, sentences: Sequence[Slots], length: int) -> Self:
        shape = len(sentences), max(1, *(len(features) for features, _ in sentences))
        features = np.zeros((*shape, sentences[0][0].shape[1]), np.float32)
        is_slot, in_phrase = np.zeros(shape, bool), np.zeros((*shape, length), bool)
        for row, (own, tokens) in enumerate(sentences):
            features[row, : len(own)], is_slot[row, : len(own)] = own, True
            in_phrase[row, : len(own), : tokens.shape[1]] = tokens[:, :length]
        return cls._make(map(torch.from_numpy, (features, is_slot, in_phrase)))


def phrase_tokens(spans: np.ndarray, tokenizer: Any, sentence: str) -> np.ndarray:
    """From spans of characters to slots × tokens."""
    starts, ends = np.array(tokenizer.encode(sentence).offsets if spans.any() else [(0, 0)]).T
    return (starts < spans[:, 1:]) & (ends > spans[:, :1])


class Fusion(nn.Module):
    """H + σ(W [H; A]) ⊙ A, where A is the attention of the states H to the slots. With no slot, it is H."""

    def __init__(self, way: Retrieval, size: int, width: int, heads: int) -> None:
        super().__init__()
        self.way, self.heads, self.enter, self.norm = way, heads, nn.Linear(size, width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.leave = (nn.Linear(width, width) for _ in range(4))
        self.gate = nn.Linear(2 * width, width)
        if way != "sentence":
            self.of_text = nn.Linear(width, width)
        if way == "phrase":
            self.of_slot = nn.Linear(width, width)

    def forward(self, states: torch.Tensor, is_token: torch.Tensor, memory: Memory) -> torch.Tensor:
        """From and to sentences × tokens × width."""
        has_slots = memory.is_slot.any(dim=1, keepdim=True)
        visible = memory.is_slot | ~has_slots  # Attention to nothing would give NaN.
        slots = self.enter(memory.features.to(states.dtype))
        if self.way == "phrase":  # A first gate adds each of the phrase's tokens to its regions.
            gate = (self.of_slot(slots)[:, :, None] + self.of_text(states)[:, None]).sigmoid()
            slots = slots + (gate * states[:, None] * memory.in_phrase[..., None]).sum(dim=2)
        slots = self.norm(slots)
        if self.way == "given":  # The sentence as a whole weighs its images.
            sentence = (states * is_token[..., None]).sum(dim=1) / is_token.sum(dim=1, keepdim=True)
            scores = (slots @ self.of_text(sentence)[..., None]) * states.shape[2] ** -0.5
            slots = slots * scores.masked_fill(~visible[..., None], -torch.inf).softmax(dim=1)
        output = multi_head_attention(self.query(states), self.key(slots), self.value(slots), self.heads, keys=visible)
        seen = self.leave(output)
        return states + self.gate(torch.cat([states, seen], dim=2)).sigmoid() * seen * has_slots[..., None]
