"""Chooses the training examples that become a validation set."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Self, TypeVar

from dkd.io import digests

Example = TypeVar("Example")

_USUAL_SHARE = 0.05
_MAX_FITTED_COUNT = 1000
_MIN_FITTED_COUNT = 100
_MIN_FITTED_GROUPS = 20
"""The examples of one group are alike, so however large the groups are, a score needs this many of them."""
_LARGEST_SHARE = 0.25
"""`min_count` takes no more than this share of a corpus."""


@dataclass(frozen=True)
class Holdout:
    """A task's rule for which of its training examples are held out for validation, and how many.

    It never depends on the run's seed, so all runs on a corpus are scored on the same examples. Give either a `count`
    or a `share`.
    """

    order: Literal["first", "hash"]
    """`first` takes the first examples. `hash` takes those with the smallest digests, whatever the file's order."""
    count: int | None = None
    share: float | None = None
    """The fraction of all examples to hold out. It always comes to at least one example."""
    max_share: float | None = None
    """The largest fraction that `count` may take, so that a small corpus keeps most of its examples for training."""
    min_count: int = 1
    """The fewest examples that `max_share` may leave. This floor itself takes at most a quarter of the corpus."""

    @classmethod
    def of(cls, size: int | Literal["auto"], group_size: float = 1) -> Self:
        """Returns the rule, by hash, for a value of `data.holdout`.

        A number takes that many examples, and at most 5% of the corpus. `auto` takes 5%, but at most 1,000 examples,
        and at least 100 or else a quarter of the corpus. If whole groups are selected, such as the questions about one
        image, `group_size` is their mean number of examples.
        """
        if size != "auto":
            return cls("hash", count=size, max_share=_USUAL_SHARE)
        count = max(math.ceil(_MAX_FITTED_COUNT / group_size), _MIN_FITTED_GROUPS)
        min_count = max(math.ceil(_MIN_FITTED_COUNT / group_size), _MIN_FITTED_GROUPS)
        return cls("hash", count=count, max_share=_USUAL_SHARE, min_count=min_count)

    def __post_init__(self) -> None:
        if (self.count is None) == (self.share is None):
            raise ValueError("A Holdout needs either a count or a share.")

    def select(self, examples: Iterable[Example], total: int | None = None) -> Iterator[Example]:
        """Returns the examples to hold out, and keeps no others in memory.

        `total` is the number of all examples, which `share` and `max_share` need. To be ordered by `hash`, an example
        must be a value that JSON can hold.
        """
        size = self._size(total)
        if self.order == "first":
            return islice(examples, size)
        return iter(heapq.nsmallest(size, examples, key=lambda example: digests.of_values([example])))

    def select_distinct(
        self, examples: Iterable[Example], key: Callable[[Example], Any], total: int | None = None
    ) -> list[Example]:
        """Returns one example for each of the keys with the smallest digests, in the order of those digests.

        `key` says what identifies an example, as a JSON value. Copies of an example take one place, and the first of
        them is returned. The caller keeps all of them out of training. Without a `total`, `max_share` is a share of
        the distinct examples, which are counted in the same pass.
        """
        if total is None and self.count is not None and self.max_share is not None:
            size = self.count
            enough_to_count = math.ceil(self.count / self.max_share)  # With this many, `max_share` is no limit.
        else:
            size = self._size(total)
            enough_to_count = 0

        counted_digests: set[int] = set()
        chosen: dict[int, Example] = {}
        negated_digests: list[int] = []  # As a heap, this has the largest of the chosen digests on top.
        for example in examples:
            digest = int(digests.of_values([key(example)]), 16)
            if len(counted_digests) < enough_to_count:
                counted_digests.add(digest)
            if digest in chosen:
                continue
            chosen[digest] = example
            heapq.heappush(negated_digests, -digest)
            if len(chosen) > size:
                del chosen[-heapq.heappop(negated_digests)]

        if len(counted_digests) < enough_to_count:
            size = self._size(len(counted_digests))
        return [chosen[digest] for digest in sorted(chosen)[:size]]

    def _size(self, total: int | None) -> int:
        """Returns how many examples to hold out, of `total` examples in all."""
        if self.count is not None and self.max_share is None:
            return self.count
        if total is None:
            raise ValueError("A Holdout with a share needs the total number of examples.")

        if self.count is not None and self.max_share is not None:
            floor = min(self.min_count, int(_LARGEST_SHARE * total))
            limit = max(1, floor, int(self.max_share * total))
            return min(self.count, limit)
        assert self.share is not None
        return max(1, round(self.share * total))
