"""Bounds the cost of the final scores, for a task whose models write text for only a sample of a large split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.distributed.ranks import Ranks
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.generation.sample import sampler_of
from dkd.sdk.predictor import Predictor
from dkd.sdk.task import Task
from dkd.training.evaluation import (
    Evaluation,
    SelectedRecords,
    SplitRecords,
    TeacherReferences,
    predict,
    score_predictions,
)

_RECORDS_PER_READ = 256


def stored_length(cache: CacheColumns, split: str) -> int:
    """Returns the number of records that a cache has for a split. It reads no file."""
    lengths = [manifest.splits[split].samples for manifest in cache.manifests.values() if split in manifest.splits]
    return max(lengths, default=0)


def sample_size(task: Task[Any], cache: CacheColumns | None) -> int | None:
    """Returns the most records of a split that a model writes text for, or None if there is no limit."""
    sampler = sampler_of(task.student_spec)
    if not sampler:
        return None
    return sampler.size(stored_length(cache, task.data_spec.splits.train) if cache else None)


def choose_sample(task: Task[Any], records: SplitRecords, size: int | None) -> list[int] | None:
    """Returns the positions of a split's sample in ascending order, or None if it needs no sample."""
    sampler = sampler_of(task.student_spec)
    if not sampler or size is None or len(records) <= size:
        return None
    assets = records.cache.assets if isinstance(records, JoinedReader) else None
    return sampler.choose(_stream(records), size, assets)


def _stream(records: SplitRecords) -> Iterator[Record]:
    """Yields every record of a split. A cache's arrays are not read."""
    if not isinstance(records, JoinedReader):
        for chunk in records.chunks(_RECORDS_PER_READ, 0, 1):
            yield from chunk
            Progress.moved()
        return

    for start in range(0, len(records), _RECORDS_PER_READ):
        rows = range(start, min(start + _RECORDS_PER_READ, len(records)))
        for sample in records.read(rows, fields=dict.fromkeys(records.fields, ())):
            yield sample.record
        Progress.moved()


def evaluate_with_sample(
    task: Task[Any],
    predictor: Predictor,
    split: str,
    records: SplitRecords,
    sample: Sequence[int],
    ranks: Ranks,
    references: TeacherReferences | None,
) -> Evaluation:
    """Does as `evaluate` does, but has text written for only the records at the positions in `sample`.

    The sample is predicted by itself, so that its batches are full.
    """
    log.info(f"{split}: the model writes text for a sample of {len(sample):,} of its {len(records):,} records.")
    other_rows = sorted(set(range(len(records))) - set(sample))
    parts = [("the sample", sample, predictor), ("the rest", other_rows, _WithoutWriting(predictor))]

    records_by_row: dict[int, Record] = {}
    predictions_by_row: dict[int, Any] = {}
    for name, rows, part_predictor in parts:
        part = _select(records, rows)
        part_records, part_predictions = predict(task, nullcontext(part_predictor), f"{split}, {name}", part, ranks)
        records_by_row.update(zip(rows, part_records, strict=True))
        predictions_by_row.update(zip(rows, part_predictions, strict=True))

    all_records = [records_by_row[row] for row in range(len(records))]
    predictions = [predictions_by_row[row] for row in range(len(records))]
    evaluation = score_predictions(task, all_records, predictions, ranks, references)

    # The split's first records may have no text to show.
    shown_rows = sample[: len(evaluation.samples)]
    return replace(
        evaluation, samples=[task.metrics_spec.show(all_records[row], predictions[row]) for row in shown_rows]
    )


@dataclass(frozen=True)
class _WithoutWriting:
    """Makes a predictor's cheap predictions only."""

    predictor: Any

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        return self.predictor.predict_without_writing(records, counts)


def _select(records: SplitRecords, rows: Sequence[int]) -> SplitRecords:
    if isinstance(records, JoinedReader):
        return SelectedRecords(records, rows)
    return _FilteredRecords(records, frozenset(rows))


@dataclass(frozen=True)
class _FilteredRecords:
    """Reads the records at some positions of a split that can only be read in order, as `SplitRecords` does."""

    records: SplitRecords
    rows: frozenset[int]

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self, size: int, first_chunk: int, step: int) -> Iterator[list[Record]]:
        selected = (record for row, record in enumerate(_stream(self.records)) if row in self.rows)
        all_chunks = iter(lambda: list(islice(selected, size)), [])
        return islice(all_chunks, first_chunk, None, step)
