"""Keeps a run from being scored on examples that the student of `train.start_from` was trained on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.runs.folder import RECIPE, RunFolder
from dkd.sdk.corpus.overlap import find_overlap
from dkd.sdk.data import Record
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task
from dkd.training.leakage import overlapping_rows, scored_records
from dkd.training.rescoring import find_training_cache

_EXCLUDE_OVERLAP = "data.exclude_overlap"
_MAX_SEEN_SHARE_OF_VALIDATION = 0.05
"""An edit of the corpus moves a few training examples into a holdout, which is no reason to throw the weights away."""


def refuse_seen_examples(task: Task[Any], cache: CacheColumns) -> None:
    """Refuses a start from weights that were trained on a test example, or on more than a few validation examples."""
    if task.recipe.flat().get(_EXCLUDE_OVERLAP) is False:
        return

    splits = task.data_spec.splits
    for training in _earlier_trainings(task):
        if training.task.data_spec.overlap_keys and not task.data_spec.overlap_keys:
            continue  # The new recipe says that its splits are meant to overlap.

        for split in splits.evaluated:
            records = list(scored_records(task, cache, [split]))
            seen_count = training.count_seen(records)
            if not seen_count:
                continue

            finding = (
                f"The weights of train.start_from were trained, in {training.run.path}, on {seen_count:,} of the "
                f"{len(records):,} examples in {split}"
            )
            if split in splits.tests or seen_count > _MAX_SEEN_SHARE_OF_VALIDATION * len(records):
                raise UserError(f"{finding}, whose scores would flatter the student. {_remedy(task, split)}")
            log.warning(f"{finding}, whose scores are therefore slightly too good.")


def _remedy(task: Task[Any], split: str) -> str:
    remedies = [f"Give {split} examples that are new"]
    if split not in task.data_spec.splits.tests:
        remedies.append("hold out no more than that run did and by the same rule")
    return ", or ".join([*remedies, "train without train.start_from."])


@dataclass
class _EarlierTraining:
    """The examples that one earlier run's batches were drawn from."""

    run: RunFolder
    task: Task[Any]
    cache: CacheColumns

    def count_seen(self, scored: list[Record]) -> int:
        """Returns how many of the `scored` records the run's training examples give away."""
        rows = overlapping_rows(self._comparing_task, self.cache, scored)
        if len(rows):
            rows = np.setdiff1d(rows, self._left_out_rows)

        keys_of = self._comparing_task.data_spec.overlap_keys
        if len(rows) == 0 or keys_of is None:
            return min(len(rows), len(scored))

        # A common sentence is in many training examples, and is still only one scored record.
        split = self.task.data_spec.splits.train
        first_column = next(iter(self.cache.stored_fields(split)))
        seen_records = JoinedReader(self.cache, split, {first_column: ()}).records(rows.tolist())
        return max(1, len(find_overlap(scored, seen_records, keys_of)))  # A task may compare more than the keys.

    @cached_property
    def _comparing_task(self) -> Task[Any]:
        """The run's task, set to find overlap even if the run itself did not look for any."""
        if self.task.recipe.flat().get(_EXCLUDE_OVERLAP) is False:
            return load_task(str(self.run.path / RECIPE), [f"{_EXCLUDE_OVERLAP}=true"])
        return self.task

    @cached_property
    def _left_out_rows(self) -> np.ndarray:
        if not self.run.leaves_out_overlap():
            return np.empty(0, np.int64)
        return overlapping_rows(self.task, self.cache)


def _earlier_trainings(task: Task[Any]) -> Iterator[_EarlierTraining]:
    """Yields the run that the task starts from, then the run that this one started from, and so on."""
    visited_paths = {task.recipe.output}
    path = task.recipe.train.start_from
    while path and path not in visited_paths:
        visited_paths.add(path)
        run = RunFolder(path)
        earlier_task = None
        cache = None
        with suppress(UserError, OSError):
            earlier_task = run.task()
            cache = find_training_cache(earlier_task, run)

        if earlier_task and cache:
            yield _EarlierTraining(run, earlier_task, cache)
        else:
            log.warning(f"{path} or its cache is gone, so dkd cannot tell whether it trained on a scored example.")
        path = earlier_task.recipe.train.start_from if earlier_task else None
