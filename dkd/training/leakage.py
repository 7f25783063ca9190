"""Keeps what a run is validated or tested on out of its batch plan. The cache holds the whole training split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.reporting.progress import format_count, log
from dkd.sdk.data import Record
from dkd.sdk.task import Task

_TRAINING_RECORDS_PER_READ = 4096


@dataclass(frozen=True)
class LeftOut:
    """The rows of the training split that are in no batch. By default there are none."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    held_out_count: int = 0
    """How many of the rows are left out only because dkd itself drew the validation set from the training split."""

    @property
    def overlap_count(self) -> int:
        """How many of the rows are also in a validation or test set that the user gave."""
        return len(self.rows) - self.held_out_count

    def announce(self) -> None:
        """Tells the user how many examples are left out, and why."""
        if self.held_out_count:
            examples = format_count(self.held_out_count, "training examples")
            log.info(f"Held out {examples} for validation, counting their repeats and what was made from them.")
        if self.overlap_count:
            examples = format_count(self.overlap_count, "training examples")
            log.info(f"Left out {examples} whose text is also in the validation or test set.")


def find_left_out(task: Task[Any], cache: CacheColumns) -> LeftOut:
    """Finds the training rows that overlap a scored split, and counts those that are held out for validation."""
    splits = task.data_spec.splits
    rows = overlapping_rows(task, cache)
    if len(rows) == 0 or not splits.train_contains_validation:
        return LeftOut(rows)

    # Here the validation set was drawn from the training split, so its rows overlap by design. They count as held out,
    # unless they overlap a test set too.
    test_splits = [split for split in splits.evaluated if split != splits.validation]
    rows_in_tests = overlapping_rows(task, cache, scored_records(task, cache, test_splits))
    return LeftOut(rows, held_out_count=len(rows) - len(rows_in_tests))


def scored_records(task: Task[Any], cache: CacheColumns, splits: Iterable[str]) -> Iterator[Record]:
    """Streams the cached records of these validation or test splits, as evaluation reads them."""
    for split in splits:
        reader = JoinedReader(cache, split, task.student_spec.evaluation_fields(split))
        yield from reader.stream(task.student_spec.eval_batch_size)


def overlapping_rows(task: Task[Any], cache: CacheColumns, scored: Iterable[Record] | None = None) -> np.ndarray:
    """Returns the rows of the training split that would give away one of the `scored` records.

    By default, `scored` is every record of the cache's validation and test splits.
    """
    splits = task.data_spec.splits
    if scored is None:
        scored = scored_records(task, cache, splits.evaluated)

    first_column = next(iter(cache.stored_fields(splits.train)))
    reader = JoinedReader(cache, splits.train, {first_column: ()})  # This reads the records, and none of the arrays.
    return task.data_spec.overlap(cache.assets, reader.stream(_TRAINING_RECORDS_PER_READ), scored)
