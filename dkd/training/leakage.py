"""Keeps what is validated or tested on out of the batch plan. The cache holds all of the training split."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.errors import UserError
from dkd.sdk.data import Record
from dkd.sdk.task import Task
from dkd.training.plan import BatchPlan

_TRAINING_RECORDS_AT_A_TIME = 4096


def scored_records(task: Task[Any], cache: CacheColumns, splits: Iterable[str]) -> Iterator[Record]:
    for split in splits:
        reader = JoinedReader(cache, split, task.student_spec.evaluation_fields(split))
        yield from reader.stream(task.student_spec.eval_batch_size)


def overlapping_rows(task: Task[Any], cache: CacheColumns, scored: Iterable[Record] | None = None) -> np.ndarray:
    """Of the training split: those that give away a `scored` record, by default of the cache's other splits."""
    splits = task.data_spec.splits
    training = JoinedReader(cache, splits.train, {next(iter(cache.stored(splits.train))): ()})
    scored = scored_records(task, cache, splits.evaluated) if scored is None else scored
    return task.data_spec.overlap(cache.assets, training.stream(_TRAINING_RECORDS_AT_A_TIME), scored)


def plan_without(task: Task[Any], reader: JoinedReader, left_out: np.ndarray) -> tuple[BatchPlan, int]:
    """With the number of steps to train for."""
    train, spec, assets = task.recipe.train, task.student_spec, reader.cache.assets

    def plan(repeats: np.ndarray | None) -> BatchPlan:
        used = np.ones(len(reader), bool) if repeats is None else np.broadcast_to(repeats, len(reader)) > 0
        if used.sum() == used[left_out].sum():
            raise UserError(
                "Every training example is also in the validation or test set, so none is left to train on. Give each "
                "split its own text, or set data.exclude_overlap=false."
            )
        order = {"window": train.shuffle_shards, "seed": task.recipe.seed}
        return BatchPlan(
            reader.lengths(), reader.shard_samples, spec.batching(), left_out=left_out, repeats=repeats, **order
        )

    whole = plan(spec.repeats(assets))
    total = train.steps or max(1, whole.steps_in(train.epochs))
    if spec.final_share:
        whole.ending = total - round(spec.final_share * total), plan(spec.final_repeats(assets))
    return whole, total
