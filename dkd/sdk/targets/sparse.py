"""Represents a teacher's next-token distributions in a few numbers each.

Keeping only the top k tokens would bias the student towards them (Anshumann et al. 2025). So the top k are kept
exactly, and the tail's mass is spread over tokens that are drawn from the tail. The expected loss and gradient are then
those of the whole distribution.
"""

from typing import NamedTuple

import numpy as np
import torch


class SparseTargets(NamedTuple):
    """Holds the teacher's distribution for each token, as a few vocabulary entries with their probabilities."""

    ids: torch.Tensor
    """[tokens, entries]. An id may be repeated. With no entries, `probs` covers the first ids of the vocabulary."""
    probs: torch.Tensor
    """[tokens, entries]. A row of zeros adds nothing to a loss."""
    entropy: torch.Tensor
    """[tokens]: the entropy of the teacher's whole distribution."""

    def select(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns the columns of `scores`, which is [tokens, vocab_size], that line up with `probs`."""
        is_sparse = self.ids.shape[1] > 0
        if is_sparse:
            return scores.gather(1, self.ids)
        return scores[:, : self.probs.shape[1]]


def sparsify(
    log_probs: torch.Tensor, top_k: int | None, samples: int, seed: int | np.random.Generator
) -> SparseTargets:
    """Reduces `log_probs`, which is [tokens, vocab_size], to the `top_k` entries and so many `samples` from the tail.

    Every entry is kept if `top_k` is None, or if the vocabulary is too small for anything to be saved.
    """
    tokens, vocab_size = log_probs.shape
    probs = log_probs.exp()
    # The floor keeps an impossible token's 0 · -inf from being NaN.
    entropy = -torch.linalg.vecdot(probs, log_probs.clamp(min=torch.finfo(log_probs.dtype).min))
    if top_k is None or top_k + samples >= vocab_size:
        all_ids = torch.arange(vocab_size, device=probs.device).repeat(tokens, 1)
        return SparseTargets(all_ids, probs, entropy)

    top_probs, top_ids = probs.topk(top_k, dim=1)
    tail_cdf = probs.scatter(1, top_ids, 0).cumsum(dim=1)  # [tokens, vocab_size]
    tail_mass = tail_cdf[:, -1:]

    # The tail is cut into strata of equal mass, with one draw from each. That has less variance than independent draws.
    strata = max(1, samples)  # With no samples, this avoids a division by 0.
    jitter = np.random.default_rng(seed).random((tokens, samples))
    quantiles = torch.from_numpy((np.arange(samples) + jitter) / strata).to(tail_mass)  # [tokens, samples]
    sampled_ids = torch.searchsorted(tail_cdf, tail_mass * quantiles, right=True).clamp(max=vocab_size - 1)
    sampled_probs = (tail_mass / strata).expand(-1, samples)

    ids = torch.cat([top_ids, sampled_ids], dim=1)
    return SparseTargets(ids, torch.cat([top_probs, sampled_probs], dim=1), entropy)
