"""Chooses each reply's next token from its logits: the likeliest, or a seeded draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopPLogitsWarper

_STOCK_TOP_K = 50
"""`transformers` samples from so many tokens if a model's settings do not say."""

# These are the constants of the SplitMix64 generator, as signed integers.
_SPLITMIX_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))
_UNIFORM_BITS = 23
"""With so many bits, the middle of every interval is a number of fp32 that is neither 0 nor 1."""


@dataclass(frozen=True)
class Sampling:
    """Says how tokens are chosen. The settings mean what they do in `transformers`, and the defaults are greedy."""

    temperature: float = 0.0
    """At 0 the likeliest token is taken, and only the repetition penalty applies."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, generation_config: Any) -> Self:
        """Returns the settings that stock `generate` takes from a model's generation config."""
        penalty = generation_config.repetition_penalty or 1.0
        if not generation_config.do_sample:
            return cls(repetition_penalty=penalty)

        return cls(
            temperature=1.0 if generation_config.temperature is None else generation_config.temperature,
            top_p=1.0 if generation_config.top_p is None else generation_config.top_p,
            top_k=_STOCK_TOP_K if generation_config.top_k is None else generation_config.top_k,
            min_p=generation_config.min_p or 0.0,
            repetition_penalty=penalty,
        )

    def choose(self, logits: torch.Tensor, sequences: Sequence[list[int]], seeds: Sequence[int]) -> torch.Tensor:
        """Returns [rows]: the token that follows each sequence, given its logits of [rows, vocab_size].

        A draw depends only on the row's logits, its seed and its sequence's length.
        """
        if self.repetition_penalty != 1:
            logits = self._penalize(logits, sequences)
        if not self.temperature:
            return logits.argmax(dim=1)

        # The top k come first, so that the other steps sort and hash only those.
        if 0 < self.top_k < logits.shape[1]:
            logits, token_ids = logits.topk(self.top_k, dim=1)
        else:
            token_ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        for warper in self._warpers():
            logits = warper(None, logits)

        # Unlike a draw from the cumulative sum, the Gumbel-max draw changes with rounding only where two tokens tie.
        noise = _gumbel_noise(token_ids, seeds, [len(sequence) for sequence in sequences])
        choices = (logits + noise).argmax(dim=1, keepdim=True)
        return token_ids.gather(1, choices)[:, 0]

    def _warpers(self) -> list[Any]:
        warpers: list[Any] = [TemperatureLogitsWarper(float(self.temperature))]
        if self.top_p < 1:
            warpers.append(TopPLogitsWarper(self.top_p))
        if self.min_p:
            warpers.append(MinPLogitsWarper(self.min_p))
        return warpers

    def _penalize(self, logits: torch.Tensor, sequences: Sequence[list[int]]) -> torch.Tensor:
        # A token is penalized once however often it occurs, so a row's own first token is harmless padding.
        length = max(len(sequence) for sequence in sequences)
        rows = [sequence + sequence[:1] * (length - len(sequence)) for sequence in sequences]
        input_ids: Any = torch.from_numpy(np.array(rows, np.int64)).to(logits.device)
        processor: Any = RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
        return processor(input_ids, logits)


GREEDY = Sampling()


def _gumbel_noise(token_ids: torch.Tensor, seeds: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
    """Returns standard Gumbel noise for `token_ids` of [rows, candidates], the same on any device.

    Each value is a hash of the token and of its row's seed and position. So no generator has to be kept for a reply,
    and the whole batch takes a few operations.
    """
    row_keys = [
        np.random.SeedSequence(seed, spawn_key=[position]).generate_state(1, np.uint64)
        for seed, position in zip(seeds, positions, strict=True)
    ]
    keys = torch.from_numpy(np.stack(row_keys).view(np.int64)).to(token_ids.device)  # [rows, 1]

    bits = keys + token_ids * _SPLITMIX_STEP
    for shift, factor in _SPLITMIX_ROUNDS:
        bits = (bits ^ _top_bits(bits, 64 - shift)) * factor
    uniform = (_top_bits(bits, _UNIFORM_BITS).float() + 0.5) / (1 << _UNIFORM_BITS)
    return -(-uniform.log()).log()


def _top_bits(bits: torch.Tensor, count: int) -> torch.Tensor:
    """Returns the highest `count` of 64 bits. The mask undoes the sign that a shift of signed integers copies."""
    return (bits >> (64 - count)) & ((1 << count) - 1)
