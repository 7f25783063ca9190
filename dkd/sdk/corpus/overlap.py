"""Finds the training examples that would give a validation or test example away."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Example = TypeVar("Example")

_MIN_COMMON_SHARE = 0.01
_MIN_COMMON_COUNT = 10
"""A weak key is common if at least this many training examples have it, and at least `_MIN_COMMON_SHARE` of them."""


class OverlapKeys(NamedTuple):
    """What identifies an example. A training example overlaps a scored one if they have any key in common."""

    keys: Sequence[Hashable]
    weak_keys: Sequence[Hashable] = ()
    """Keys that give nothing away if many training examples have them, such as the greeting that opens a chat."""


def find_overlap(
    training: Iterable[Example], scored: Iterable[Example], keys_of: Callable[[Example], OverlapKeys]
) -> np.ndarray:
    """Returns the sorted indices of the training examples that overlap a scored one.

    It streams the training examples, and holds only the scored examples' keys and the matches in memory.
    """
    scored_keys: set[Hashable] = set()
    for example in scored:
        identity = keys_of(example)
        scored_keys.update(identity.keys, identity.weak_keys)

    overlapping_indices = []
    weak_matches: dict[int, set[Hashable]] = {}
    training_count = 0
    for index, example in enumerate(training):
        training_count += 1
        identity = keys_of(example)
        if not scored_keys.isdisjoint(identity.keys):
            overlapping_indices.append(index)
        elif not scored_keys.isdisjoint(identity.weak_keys):
            weak_matches[index] = scored_keys.intersection(identity.weak_keys)

    # Only the whole corpus shows which weak keys are common, so the weak matches are decided after the loop. Such a
    # match counts if at least one of its keys is not common.
    match_counts = Counter(key for keys in weak_matches.values() for key in keys)
    min_common_count = max(_MIN_COMMON_COUNT, _MIN_COMMON_SHARE * training_count)
    common_keys = {key for key, count in match_counts.items() if count >= min_common_count}
    overlapping_indices += [index for index, keys in weak_matches.items() if keys - common_keys]
    return np.array(sorted(overlapping_indices), np.int64)
