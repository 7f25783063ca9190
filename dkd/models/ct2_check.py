"""Checks a CTranslate2 conversion against `transformers`, on a few sentences."""

from collections.abc import Callable, Sequence

import torch

SENTENCES_TO_CHECK = 8
TOKENS_TO_CHECK = 24
_ROUNDING_IN_NATS = 1.0
_ROUNDING_IN_DEVIATIONS = 0.25
"""In int8 a token may overtake a better one by the smaller of these, the second in the logits' standard deviations."""


@torch.inference_mode()
def first_disagreement(
    stock_greedy: Callable[[list[int]], Sequence[torch.Tensor]],
    sources: Sequence[list[int]],
    converted: Sequence[list[int]],
) -> int | None:
    """Returns the index of a source whose `converted` greedy translation takes a token that is clearly not the best.

    `stock_greedy` gives the scores of each step of a source's greedy translation under `transformers`.
    Two translations are compared up to their first difference, after which they have other pasts.
    """
    for index, (source, tokens) in enumerate(zip(sources, converted, strict=True)):
        for scores, token in zip(stock_greedy(source), tokens, strict=False):
            if token is None or token >= len(scores):
                return index
            if token == scores.argmax():
                continue
            tolerance = min(_ROUNDING_IN_NATS, _ROUNDING_IN_DEVIATIONS * float(scores[scores.isfinite()].std()))
            if not scores.max() - scores[token] <= tolerance:
                return index
            break
    return None
