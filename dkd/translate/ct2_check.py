"""Checks a CTranslate2 conversion against `transformers`, on a few sentences."""

from collections.abc import Sequence

import torch

from dkd.translate.search import Ct2Search, TransformersSearch

SENTENCES_TO_CHECK = 8
_TOKENS_TO_CHECK = 24

# In int8, a token may overtake a better one by the smaller of these two margins.
_ROUNDING_IN_NATS = 1.0
_ROUNDING_IN_STANDARD_DEVIATIONS = 0.25

_TOLERATED_SHARE = 0.25
"""The share of the sentences that may differ by more than those margins.

T5's weights lose more than the margins to int8 now and then, whereas a wrong conversion differs throughout.
"""


@torch.inference_mode()
def find_disagreement(reference: TransformersSearch, converted: Ct2Search, sources: list[list[int]]) -> int | None:
    """Returns the index of the first source that the conversion translates wrongly, or None if the conversion passes.

    It passes if at most `_TOLERATED_SHARE` of the sources are translated wrongly. Both searches must be greedy.
    """
    max_length = min(_TOKENS_TO_CHECK, reference.decoding.max_length_for(sources))

    wrong_indices = []
    for index, generation in enumerate(converted(sources, max_length)):
        reference_scores = reference.scores_by_step(sources[index], max_length)
        if _is_wrong(generation.token_ids, reference_scores):
            wrong_indices.append(index)

    if len(wrong_indices) > _TOLERATED_SHARE * len(sources):
        return wrong_indices[0]
    return None


def _is_wrong(token_ids: Sequence[int], reference_scores: Sequence[torch.Tensor]) -> bool:
    """Returns whether a translation leaves the reference's greedy path by more than rounding explains.

    Only the first difference counts, because after it the two decoders have read different tokens.
    """
    for token_id, scores in zip(token_ids, reference_scores, strict=False):  # scores: [vocab_size]
        if token_id is None or token_id >= len(scores):  # The reference does not have this token.
            return True
        if token_id == scores.argmax():
            continue

        # The scores of suppressed tokens are -inf, and are left out of the standard deviation.
        deviation = float(scores[scores.isfinite()].std())
        tolerance = min(_ROUNDING_IN_NATS, _ROUNDING_IN_STANDARD_DEVIATIONS * deviation)
        is_within_rounding = scores.max() - scores[token_id] <= tolerance
        return not is_within_rounding
    return False
