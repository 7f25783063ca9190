"""The gated attention that joins retrieved features to the encoder's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from dkd.api import multi_head_attention
from dkd.tasks.translation.recipe import Retrieval


class Slots(NamedTuple):
    """What one sentence retrieved. A slot is an image, or all the regions that one phrase found."""

    features: np.ndarray
    """Each slot's features, [slots, feature_size]."""
    in_phrase: np.ndarray
    """This is true on the tokens of each slot's phrase, [slots, tokens]."""


class Memory(NamedTuple):
    """The padded slots of a batch of sentences."""

    features: torch.Tensor
    """Each slot's features, [sentences, slots, feature_size]."""
    is_slot: torch.Tensor
    """This is false on padding, [sentences, slots]."""
    in_phrase: torch.Tensor
    """This is true on the tokens of each slot's phrase, [sentences, slots, tokens]."""

    @classmethod
    def of(cls, sentences: Sequence[Slots], length: int) -> Self:
        """Pads the sentences' slots to the same number, at least one, and their tokens to `length`."""
        max_slots = max(1, *(len(slots.features) for slots in sentences))
        feature_size = sentences[0].features.shape[1]
        features = np.zeros((len(sentences), max_slots, feature_size), np.float32)
        is_slot = np.zeros((len(sentences), max_slots), bool)
        in_phrase = np.zeros((len(sentences), max_slots, length), bool)

        for row, slots in enumerate(sentences):
            num_slots = len(slots.features)
            features[row, :num_slots] = slots.features
            is_slot[row, :num_slots] = True
            in_phrase[row, :num_slots, : slots.in_phrase.shape[1]] = slots.in_phrase[:, :length]
        return cls(torch.from_numpy(features), torch.from_numpy(is_slot), torch.from_numpy(in_phrase))


def phrase_tokens(spans: np.ndarray, tokenizer: Any, sentence: str) -> np.ndarray:
    """Turns spans of characters, [slots, 2], into a mask, [slots, tokens], of the tokens that overlap each span."""
    # Slots of whole images have empty spans, and need no tokenizing.
    offsets = tokenizer.encode(sentence).offsets if spans.any() else [(0, 0)]
    token_starts, token_ends = np.array(offsets).T
    return (token_starts < spans[:, 1:]) & (token_ends > spans[:, :1])


class Fusion(nn.Module):
    """Computes H + σ(W [H; A]) ⊙ A, where A is the attention of the states H to the slots. With no slot, that is H."""

    def __init__(self, way: Retrieval, feature_size: int, width: int, heads: int) -> None:
        super().__init__()
        self.way = way
        self.heads = heads

        # These names are stored in exports. `enter` projects the features to the model's width, and `leave` is
        # attention's output projection. `of_text` and `of_slot` project the two inputs of the first gate or weighting.
        self.enter = nn.Linear(feature_size, width)
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.leave = nn.Linear(width, width)
        self.gate = nn.Linear(2 * width, width)
        if way != "sentence":
            self.of_text = nn.Linear(width, width)
        if way == "phrase":
            self.of_slot = nn.Linear(width, width)

    def forward(self, hidden_states: torch.Tensor, is_token: torch.Tensor, memory: Memory) -> torch.Tensor:
        """Adds the retrieved features to the encoder's states, [sentences, tokens, width].

        `is_token`, [sentences, tokens], is false on padding.
        """
        has_slots = memory.is_slot.any(dim=1, keepdim=True)
        # Attention to nothing would give NaN, so a sentence with no slot attends to its padding. The last line
        # multiplies that result by 0.
        is_visible = memory.is_slot | ~has_slots
        slots = self.enter(memory.features.to(hidden_states.dtype))  # [sentences, slots, width]

        if self.way == "phrase":  # A first gate adds each of the phrase's tokens to its regions.
            # The gate is [sentences, slots, tokens, width], and the sum is over the tokens.
            token_gate = (self.of_slot(slots)[:, :, None] + self.of_text(hidden_states)[:, None]).sigmoid()
            slots = slots + (token_gate * hidden_states[:, None] * memory.in_phrase[..., None]).sum(dim=2)
        slots = self.norm(slots)

        if self.way == "given":  # The sentence as a whole weighs its images.
            mean_state = (hidden_states * is_token[..., None]).sum(dim=1) / is_token.sum(dim=1, keepdim=True)
            scores = (slots @ self.of_text(mean_state)[..., None]) * hidden_states.shape[2] ** -0.5
            slots = slots * scores.masked_fill(~is_visible[..., None], -torch.inf).softmax(dim=1)

        query = self.query(hidden_states)
        context = multi_head_attention(query, self.key(slots), self.value(slots), self.heads, keys=is_visible)
        context = self.leave(context)  # [sentences, tokens, width]
        gate = self.gate(torch.cat([hidden_states, context], dim=2)).sigmoid()
        return hidden_states + gate * context * has_slots[..., None]
