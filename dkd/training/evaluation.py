"""Scores a student on a split. Each rank predicts some of the records, and the main rank scores them all."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from dkd.cache.joined import JoinedReader
from dkd.config.recipe import flatten
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.generation.budget import ValidationBatch
from dkd.sdk.metrics import Scores
from dkd.sdk.nn.precision import DTYPES, Precision
from dkd.sdk.predictor import Predictor
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.weights import on_demand
from dkd.weights.on_demand import WeightLoader

_SAMPLES_TO_SHOW = 5

TeacherReferences = dict[int, Record]
"""In a split that has no gold answers, these records have the teacher's. A key is a position in the split."""


class SplitRecords(Protocol):
    """Reads the records of one split, from the cache or from the corpus."""

    def __len__(self) -> int: ...

    def chunks(self, size: int, first_chunk: int, step: int) -> Iterator[list[Record]]:
        """Cuts the split into chunks of `size` records, and yields the chunks `[first_chunk::step]`."""


@dataclass(frozen=True)
class SelectedRecords:
    """Reads the records at some positions of a cached split, as `SplitRecords` does."""

    reader: JoinedReader
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self, size: int, first_chunk: int, step: int) -> Iterator[list[Record]]:
        for start in range(first_chunk * size, len(self.rows), step * size):
            yield self.reader.records(self.rows[start : start + size])

    def stream(self, size: int) -> Iterator[Record]:
        """Yields every record, reading `size` at a time."""
        return chain.from_iterable(self.chunks(size, first_chunk=0, step=1))


@dataclass(frozen=True)
class Evaluation:
    """Holds a split's predictions and scores. Every rank has the same."""

    records: list[Record]
    """The split's records in order, without their arrays."""
    predictions: list[Any]
    scores: Scores
    samples: list[dict[str, str]]
    """The first few predictions, as the task shows them to a reader."""


class _PredictedRecord(NamedTuple):
    record: Record
    prediction: Any


@dataclass(frozen=True)
class _ValidationPredictor:
    """Tells a predictor which of a validation's batches each of this rank's is, so that it can bound its work."""

    predictor: Any
    batches: Iterator[ValidationBatch]

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        return self.predictor.predict_validation(records, counts, next(self.batches))


def evaluate(
    task: Task[Any],
    predictor_context: AbstractContextManager[Predictor],
    split: str,
    records: SplitRecords,
    ranks: Ranks,
    references: TeacherReferences | None = None,
    counts: Counter[str] | None = None,
) -> Evaluation:
    """Predicts a split, and scores it against the `references` if it has any. Every rank must call it."""
    all_records, predictions = predict(task, predictor_context, split, records, ranks, counts)
    return score_predictions(task, all_records, predictions, ranks, references)


def score_predictions(
    task: Task[Any],
    all_records: list[Record],
    predictions: list[Any],
    ranks: Ranks,
    references: TeacherReferences | None = None,
) -> Evaluation:
    """Scores a split's predictions, against the `references` if it has any. Every rank must call it."""
    # Records that hold the teacher's answers already can all be scored, and not only the teacher's sample of them.
    if references and all(reference == all_records[row] for row, reference in references.items()):
        references = None
    scored_records = list(references.values()) if references else all_records
    scored_predictions = [predictions[row] for row in references] if references else predictions

    scores = ranks.on_main(lambda: task.metrics_spec.score(scored_records, scored_predictions))
    shown_pairs = zip(scored_records[:_SAMPLES_TO_SHOW], scored_predictions, strict=False)
    samples = [task.metrics_spec.show(record, prediction) for record, prediction in shown_pairs]
    return Evaluation(all_records, predictions, scores, samples)


def predict(
    task: Task[Any],
    predictor_context: AbstractContextManager[Predictor],
    split: str,
    records: SplitRecords,
    ranks: Ranks,
    counts: Counter[str] | None = None,
) -> tuple[list[Record], list[Any]]:
    """Returns a split's records without their arrays, and the prediction for each. Every rank must call it.

    The predictor comes from a context because it may gather sharded weights. Every rank must have left that context
    before the ranks exchange their results. The notable cases that it counts are added to `counts`, or else logged.
    """
    batch_size = task.student_spec.eval_batch_size
    total_records = len(records)
    rank_chunks = []
    rank_counts: Counter[str] = Counter()  # The predictor counts notable cases here, by description, for the log.
    with ranks.together(), predictor_context as predictor, Progress(split, "records", total_records) as progress:
        for chunk in records.chunks(batch_size, ranks.index, ranks.count):
            pairs = zip(chunk, predictor.predict(chunk, rank_counts), strict=True)
            rank_chunks.append([_PredictedRecord(_without_arrays(record), prediction) for record, prediction in pairs])
            # The progress covers all ranks, each of which is taken to have finished a chunk too.
            progress.advance(min(batch_size * ranks.count, total_records - progress.done))

    # The ranks took the chunks in turn, so taking them back in turn restores the split's order.
    results: list[_PredictedRecord] = []
    for chunks_of_one_turn in zip_longest(*ranks.gather(rank_chunks), fillvalue=[]):
        results.extend(chain.from_iterable(chunks_of_one_turn))
    all_records = [result.record for result in results]
    predictions = [result.prediction for result in results]

    total_counts = sum(ranks.gather(rank_counts), Counter[str]())
    if counts is not None:
        counts.update(total_counts)
    else:
        for description, count in total_counts.items():
            log.info(f"{split}: {description}: {count:,}")
    return all_records, predictions


def _without_arrays(record: Record) -> Record:
    return {key: value for key, value in record.items() if not isinstance(value, np.ndarray)}


def validation_dtype(student: StudentModel, precision: Precision, device: torch.device) -> torch.dtype:
    """Returns the type of the weights that a run validates with."""
    if device.type != "cpu" and student.predicts_with_16_bit_weights:
        return DTYPES[precision]
    return torch.float32


def as_stored(student: StudentModel, load_weight: WeightLoader) -> WeightLoader:
    """Returns a loader of the weights that the student would be exported with."""
    return lambda name: student.stored_weight(load_weight(name))


def validate(
    task: Task[Any],
    student: StudentModel,
    weights: AbstractContextManager[WeightLoader],
    memory_budget: float,
    records: SplitRecords,
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
    references: TeacherReferences | None = None,
    counts: Counter[str] | None = None,
    *,
    steps_between_validations: int,
) -> tuple[Evaluation, float]:
    """Scores a weightless student on the validation split. Also returns the score that picks the best checkpoint.

    The student loads at most `memory_budget` bytes of the `weights` at a time. The loader that `weights` gives must
    return its floating-point weights in `dtype`.
    """

    batch_count = math.ceil(len(records) / task.student_spec.eval_batch_size)
    rank_positions = range(ranks.index, batch_count, ranks.count)
    batches = (ValidationBatch(position, batch_count, steps_between_validations) for position in rank_positions)

    @contextmanager
    def predictor_context() -> Iterator[Predictor]:
        with (
            weights as load_weight,
            on_demand.materialized(student, as_stored(student, load_weight), ranks.device, memory_budget, dtype),
        ):
            predictor = student.predictor()
            yield _ValidationPredictor(predictor, batches) if hasattr(predictor, "predict_validation") else predictor

    split = task.data_spec.splits.validation
    evaluation = evaluate(task, predictor_context(), split, records, ranks, references, counts)
    metric = task.metrics_spec.chosen
    score = flatten(evaluation.scores).get(metric, math.nan)  # It is absent if no example could be scored by it.
    if not math.isfinite(score):
        raise Failure(f"The validation {metric} is {score}, so no checkpoint can be chosen by it.")
    return evaluation, score
