"""Checks a CTranslate2 conversion against `transformers`, on a few sentences."""

from collections.abc import Callable, Sequence

import torch

SENTENCES_TO_CHECK = 8
TOKENS_TO_CHECK = 24
_ROUNDING_IN_NATS = 1.0
_ROUNDING_IN_DEVIATIONS = 0.25
"""In int8 a token may overtake a better one by the smaller of these, the second in the logits' standard deviations."""
_SHARE_THAT_ROUNDING_MAY_CHANGE = 0.25
"""Of the sentences. T5's weights lose more than that to int8 now and then, and a wrong conversion does throughout."""


@torch.inference_mode()
def find_disagreement(
    stock_greedy: Callable[[list[int]], Sequence[torch.Tensor]],
    sources: Sequence[list[int]],
    converted: Sequence[list[int]],
) -> int | None:
    """Returns the index of a source that a conversion translates wrongly, unless those are too few to blame it.

    `converted` has its greedy translations. `stock_greedy` gives the scores of each step under `transformers`.
    """
    wrong = [index for index, tokens in enumerate(converted) if _is_wrong(tokens, stock_greedy(sources[index]))]
    return wrong[0] if len(wrong) > _SHARE_THAT_ROUNDING_MAY_CHANGE * len(sources) else None


def _is_wrong(tokens: Sequence[int], stock_scores: Sequence[torch.Tensor]) -> bool:
    """Two translations are compared at their first difference, after which they have other pasts."""
    for token, scores in zip(tokens, stock_scores, strict=False):
        if token is None or token >= len(scores):
            return True
        if token != scores.argmax():
            tolerance = min(_ROUNDING_IN_NATS, _ROUNDING_IN_DEVIATIONS * float(scores[scores.isfinite()].std()))
            return not scores.max() - scores[token] <= tolerance
    return False
