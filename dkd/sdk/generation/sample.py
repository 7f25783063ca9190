"""What a task provides if its final scores have models write text for only a sample of a large split."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Sampler(Protocol):
    """A `StudentSpec` has one as its attribute `sampler` if writing text costs far more than its other predictions.

    The teacher and the student before training then predict only the sample. The student's predictor gets the other
    records in a method `predict_without_writing(records, counts)`.
    """

    def size(self, training_examples: int | None) -> int | None:
        """Returns the most records in a split's sample, or None for no limit. With no cache, it is given None."""

    def choose(self, records: Iterable[Any], size: int, assets: Mapping[str, Path] | None) -> list[int] | None:
        """Returns the sample's positions in ascending order, or None if no text is written for such records.

        The records have no arrays. `assets` are those of the cache that they are from, if any.
        """

    def pair(self, predictions_by_model: Sequence[list[Any]], split: str) -> list[list[Any]]:
        """Returns several models' predictions for the same records, with only the texts that all of them wrote."""


def sampler_of(student_spec: object) -> Sampler | None:
    """Returns the sampler of a task's `StudentSpec`, if it has one."""
    sampler = getattr(student_spec, "sampler", None)
    return sampler if isinstance(sampler, Sampler) else None
