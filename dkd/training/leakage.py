"""Keeps what a run is validated or tested on out of its batch plan. The cache holds the whole training split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.errors import UserError
from dkd.reporting.progress import counted, log
from dkd.sdk.data import Record
from dkd.sdk.task import Task
from dkd.training.plan import BatchPlan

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
            examples = counted(self.held_out_count, "training examples")
            log.info(f"Held out {examples} for validation, with any repeats of them.")
        if self.overlap_count:
            examples = counted(self.overlap_count, "training examples")
            log.info(f"Left out {examples} whose text is also in the validation or test set.")


def find_left_out(task: Task[Any], cache: CacheColumns) -> LeftOut:
    """Finds the training rows that overlap a scored split, and counts those that are held out for validation."""
    splits = task.data_spec.splits
    rows = overlapping_rows(task, cache)
    if len(rows) == 0 or not splits.train_contains_validation:
        return LeftOut(rows)

    test_splits = [split for split in splits.evaluated if split != splits.validation]
    rows_in_tests = overlapping_rows(task, cache, scored_records(task, cache, test_splits))
    return LeftOut(rows, held_out_count=len(rows) - len(rows_in_tests))


def scored_records(task: Task[Any], cache: CacheColumns, splits: Iterable[str]) -> Iterator[Record]:
    """Streams the cached records of these validation or test splits, as evaluation reads them."""
    for split in splits:
        reader = JoinedReader(cache, split, task.student_spec.evaluation_fields(split))
        yield from reader.stream(task.student_spec.eval_batch_size)


def overlapping_rows(task: Task[Any], cache: CacheColumns, scored: Iterable[Record] | None = None) -> np.ndarray:
    """Returns the training rows that give away a `scored` record, by default one of the cache's scored splits."""
    splits = task.data_spec.splits
    if scored is None:
        scored = scored_records(task, cache, splits.evaluated)

    first_column = next(iter(cache.stored(splits.train)))
    reader = JoinedReader(cache, splits.train, {first_column: ()})  # This reads the records, and none of the arrays.
    return task.data_spec.overlap(cache.assets, reader.stream(_TRAINING_RECORDS_PER_READ), scored)


def plan_without(task: Task[Any], reader: JoinedReader, left_out: np.ndarray) -> tuple[BatchPlan, int]:
    """Returns the plan of the run's batches without the `left_out` rows, and the number of steps to train for."""
    train = task.recipe.train
    spec = task.student_spec
    assets = reader.cache.assets

    plan = _make_plan(task, reader, left_out, spec.repeats(assets))
    total_steps = train.steps or max(1, plan.steps_in(train.epochs))

    if spec.final_share:
        final_plan = _make_plan(task, reader, left_out, spec.final_repeats(assets))
        steps_before_final = total_steps - round(spec.final_share * total_steps)
        plan.ending = (steps_before_final, final_plan)
    return plan, total_steps


def _make_plan(task: Task[Any], reader: JoinedReader, left_out: np.ndarray, repeats: np.ndarray | None) -> BatchPlan:
    """Plans epochs that have each row `repeats` times, and refuses a plan that would have no row at all."""
    is_used = np.ones(len(reader), bool) if repeats is None else np.broadcast_to(repeats, len(reader)) > 0
    if is_used.sum() == is_used[left_out].sum():
        remedy = "Give each split its own text"
        if "data.exclude_overlap" in task.recipe.flat():
            remedy += ", or set data.exclude_overlap=false"
        raise UserError(
            f"Every training example is also in the validation or test set, so none is left to train on. {remedy}."
        )

    return BatchPlan(
        reader.lengths(),
        reader.shard_samples,
        task.student_spec.batching(),
        window=task.recipe.train.shuffle_shards,
        seed=task.recipe.seed,
        left_out=left_out,
        repeats=repeats,
    )
