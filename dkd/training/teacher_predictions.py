"""Stores a teacher's predictions on the scored splits as a column of the cache, and times the teacher.

The column is none of the recipe's own, so it is in no run's fingerprint, and a run does without it if it is missing.
Its name is a digest of all that shapes it, so it is never stale: another teacher or test set has another column.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dkd.cache.build import build_columns
from dkd.cache.fingerprint import fingerprint_inputs
from dkd.cache.format import MANIFEST, Manifest
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.cache.journal import has_finished_outputs
from dkd.cache.neighbours import nearby_caches
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure, Stopped, UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.locks import locked
from dkd.io.storage import discard_folder
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.predictor import Predictor
from dkd.sdk.reuse import hash_key
from dkd.sdk.scored_models import ModelInfo, ScoredTeacher
from dkd.sdk.streaming import StreamingPreprocessor
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets, Column, Fields, Sample, SplitStats
from dkd.training.evaluation import SelectedRecords
from dkd.training.memory import TEACHER_MEMORY_ADVICE, explain_out_of_memory
from dkd.training.sampling import choose_sample, sample_size, stored_length
from dkd.training.speed import MAX_BATCHES, hardware_name, measure_speed, using_threads
from dkd.training.teacher_timings import TeacherTimings, Timing
from dkd.weights import placement

COLUMN_PREFIX = "predictions-"
_ESTIMATED_BYTES_PER_PREDICTION = 1000
_SHARD_SIZE = 256
"""A prediction is costly, so small shards keep several ranks at work, and lose little to a kill."""


@dataclass(frozen=True)
class SplitPredictions:
    """A teacher's predictions for one split, or for a sample of it."""

    rows: list[int]
    """The position of each predicted record in the split, in ascending order."""
    input_digests: list[str]
    predictions: list[Any]

    @classmethod
    def collect(cls, samples: Iterable[Mapping[str, Any]]) -> Self:
        """Gathers the records of a `PredictionsColumn`'s samples."""
        collected = cls([], [], [])
        for sample in samples:
            collected.rows.append(sample["row"])
            collected.input_digests.append(sample["digest"])
            collected.predictions.append(sample["prediction"])
        return collected

    @classmethod
    def read(cls, cache: CacheColumns, column_name: str, split: str) -> Self:
        reader = JoinedReader(cache, split, {column_name: ()})
        return cls.collect(reader.records(range(len(reader))))

    @cached_property
    def rows_by_digest(self) -> dict[str, int]:
        return dict(zip(self.input_digests, self.rows, strict=True))


class _Input(NamedTuple):
    """One of the records that `ScoredTeacher.separate` made of the split's record at `row`."""

    row: int
    record: Record


class PredictionsColumn(Column, StreamingPreprocessor[_Input, Any]):
    """Holds the teacher's prediction for each record of the scored splits, or for a sample of a large one."""

    is_reusable = True
    shows_example = False
    title = "The teacher's predictions for the scored splits"

    def __init__(self, task: Task[Any], teacher: ScoredTeacher, cache: CacheColumns, device: torch.device) -> None:
        self.task = task
        self.teacher = teacher
        self.cache = cache
        self.device = device
        self.batch_size = task.student_spec.eval_batch_size
        self.splits = list(task.data_spec.splits.evaluated)
        self.max_records = task.recipe.cache.teacher_records
        if teacher.max_records is not None:
            self.max_records = min(self.max_records, teacher.max_records)
        self.sample_size = sample_size(task, cache)
        self._rows_by_split: dict[str, list[int]] = {}

        # The column has no arrays. With float32, the job leaves TF32 off, as it is when the student is scored.
        self.cache_settings = task.recipe.cache.model_copy(update={"dtype": "float32", "shard_size": _SHARD_SIZE})
        self.wanted = fingerprint_inputs(self, self.cache_settings, {}, required=False)
        self.has_sources = not any(source.is_absent for source in self.wanted.sources.values())
        self.name = COLUMN_PREFIX + self.wanted.fingerprint[:8]

    @classmethod
    def of(cls, task: Task[Any], cache: CacheColumns, device: torch.device) -> Self | None:
        """Returns the task's column, or None if it has no teacher to score. `cache` has the recipe's own columns."""
        teacher = task.teacher_spec.scored_teacher()
        if not isinstance(teacher, ScoredTeacher) or not task.recipe.cache.teacher_records:
            return None
        return cls(task, teacher, cache, device)

    def can_be_built(self) -> bool:
        return self.has_sources and os.access(self.cache.folder, os.W_OK)

    def fields(self, split: str) -> Fields:
        return self.teacher.fields(split) or self.task.student_spec.evaluation_fields(split)

    def reader(self, split: str) -> JoinedReader:
        return JoinedReader(self.cache, split, self.fields(split))

    def settings(self) -> dict[str, Any]:
        settings = self.teacher.settings() | {"the scored splits": self.splits}
        settings["cache.teacher_records"] = self.max_records
        # A size that bounds no split is left out, so that the column keeps its name as the training split grows.
        if self.sample_size and any(stored_length(self.cache, split) > self.sample_size for split in self.splits):
            settings["the size of a split's sample"] = self.sample_size
        return settings

    def sources(self, *, required: bool) -> dict[str, Source]:
        sources = dict(self.teacher.sources(required=required))
        for split in self.splits:
            manifests = [self.cache.manifests[self.cache.holder_of(name)] for name in self.fields(split)]
            sources[f"the records of {split}"] = Source(digests.of_values([item.fingerprint for item in manifests]))
            sources |= self.teacher.input_sources(split, required=required)
        return sources

    def teacher_identity(self, device: torch.device) -> object:
        source_digests = {key: source.digest for key, source in self.teacher.sources(required=True).items()}
        return ["predictions", self.task.recipe.task, self.teacher.settings(), source_digests]

    def rows(self, split: str) -> list[int]:
        """Returns the records to predict. Those with the lowest digests are taken, so an edit moves few in or out."""
        if split not in self._rows_by_split:
            reader = self.reader(split)
            sample = choose_sample(self.task, reader, self.sample_size)
            rows = np.array(sample) if sample else np.arange(len(reader))
            if len(rows) > self.max_records:
                selected = SelectedRecords(reader, sample) if sample else reader
                records = selected.stream(self.batch_size)
                numbers = np.fromiter((int(self._digest(record), 16) for record in records), np.uint64)
                rows = np.sort(rows[np.argsort(numbers, kind="stable")[: self.max_records]])
            self._rows_by_split[split] = rows.tolist()
        return self._rows_by_split[split]

    def _digest(self, record: Record) -> str:
        """Returns a digest of a record that does not depend on its examples' order, and outlasts most edits of them."""
        lowest_key = min(hash_key("", self.teacher.key(part)) for part in self.teacher.separate(record))
        # The lowest of many keys tends to be low. Hashing it again gives every record the same chance of a sample.
        return hash_key("", lowest_key)[:8].hex()

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        stats = {}
        for split in self.splits:
            count = len(self.rows(split)) if self.sample_size else min(len(self.reader(split)), self.max_records)
            stats[split] = SplitStats(count, members=1, payload_bytes=count * _ESTIMATED_BYTES_PER_PREDICTION)
        return stats

    def read(self, split: str) -> Iterator[Record]:
        rows = self.rows(split)
        records = SelectedRecords(self.reader(split), rows).stream(self.batch_size)
        for row, record in zip(rows, records, strict=True):
            yield {"row": row, "digest": self._digest(record), "record": record}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Self:
        return self

    @cached_property
    def predictor(self) -> Predictor:
        if not self.teacher.shares_loaded_teacher:
            placement.free_loaded_teacher()
        with Progress.expected():
            return self.teacher.load(self.cache.assets, self.device)

    def inputs(self, records: Sequence[Record]) -> list[list[_Input]]:
        inputs = []
        for record in records:
            inputs.append([_Input(record["row"], part) for part in self.teacher.separate(record["record"])])
        return inputs

    def key(self, teacher_input: _Input) -> object:
        return self.teacher.key(teacher_input.record)

    def stream(self, inputs: Sequence[_Input], counts: Counter[str]) -> Generator[tuple[int, Any], None, None]:
        missing_by_row: dict[int, list[int]] = {}
        for index, item in enumerate(inputs):
            prediction = self.teacher.stored_prediction(item.record)
            if prediction is None:
                missing_by_row.setdefault(item.row, []).append(index)
            else:
                yield index, prediction

        # The examples of one record stay in one batch, since the teacher may share work among them.
        groups = list(missing_by_row.values())
        batch_size = _SHARD_SIZE if self.teacher.is_remote else self.batch_size  # A server makes its own batches.
        with explain_out_of_memory(TEACHER_MEMORY_ADVICE):
            for start in range(0, len(groups), batch_size):
                indices = list(chain.from_iterable(groups[start : start + batch_size]))
                for position, prediction in self._predict([inputs[index].record for index in indices], counts):
                    yield indices[position], prediction

    def _predict(self, records: list[Record], counts: Counter[str]) -> Iterator[tuple[int, Any]]:
        """Yields each record's index and prediction, one by one if the predictor can `stream` them."""
        if hasattr(self.predictor, "stream"):
            return self.predictor.stream(records, counts)
        return enumerate(self.predictor.predict(records, counts))

    def to_journal(self, output: Any) -> Sample:
        return Sample({"prediction": output})

    def from_journal(self, entry: Sample) -> Any:
        return entry.record["prediction"]

    def samples(
        self, records: Sequence[Record], outputs: Sequence[Sequence[Any]], counts: Counter[str]
    ) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for record, predictions in zip(records, outputs, strict=True):
            stored = {"row": record["row"], "digest": record["digest"], "prediction": predictions[0]}
            if len(predictions) > 1:
                stored |= {"prediction": self.teacher.combine(predictions), "separate": list(predictions)}
            samples.append(Sample(stored))
        return samples

    def outputs(self, sample: Sample) -> list[Any]:
        return sample.record.get("separate", [sample.record["prediction"]])


def table_split(task: Task[Any]) -> str:
    """Returns the split that the table is about: the first test split, or else validation."""
    splits = task.data_spec.splits
    return splits.tests[0] if splits.tests else splits.validation


def lacks_predictions(task: Task[Any], cache: CacheColumns) -> bool:
    """Returns whether a cache job on this machine would add the teacher's predictions to this finished cache."""
    column = PredictionsColumn.of(task, cache, torch.device("cpu"))
    return column is not None and column.can_be_built() and not (cache.folder / column.name / MANIFEST).exists()


def predict_and_time_teacher(task: Task[Any], cache: CacheColumns, ranks: Ranks) -> dict[str, Manifest]:
    """Adds the teacher's predictions and its speed to a finished cache. Every rank calls it.

    It returns the column's manifest under its name. A student can be trained without either, so a failure here is
    only a warning.
    """
    threads = torch.get_num_threads()  # Loading a teacher may change it.
    built = CacheColumns(cache.folder)
    column = None
    try:
        with ranks.together():
            column = PredictionsColumn.of(task, cache, ranks.device)
        if not column or not ranks.on_main(column.can_be_built):
            return {}
        main_name = column.name  # Another rank may have found a source absent, such as a server that has just gone.
        column.name = ranks.on_main(lambda: main_name)
        with placement.placing_teachers(ranks.device, task.recipe.cache):
            build_columns([column], built, column.cache_settings, ranks, may_link=True)
            if not column.teacher.is_remote:
                with using_threads(threads):
                    ranks.on_main(lambda: _time_teacher(column, built))
    except Stopped:
        raise
    except (Failure, OSError) as error:
        work = "timed" if built.manifests else "scored"
        log.warning(f"The teacher could not be {work}, so the table that ends a run will lack that. {error}")
        if column:
            ranks.on_main(lambda: _discard_if_unfinished(column))
    return built.manifests


def _discard_if_unfinished(column: PredictionsColumn) -> None:
    """Deletes what a failed job left, since an unfinished column would make the whole cache look unfinished.

    What a server has answered is paid for, and so is kept for the next job.
    """
    folder = column.cache.folder / column.name
    if column.teacher.is_remote and has_finished_outputs(folder):
        return
    if folder.exists() and not (folder / MANIFEST).exists():
        with suppress(UserError, OSError), locked(folder, wait=False):
            if not (folder / MANIFEST).exists():  # Another job may have finished it just now.
                discard_folder(folder)


def _time_teacher(column: PredictionsColumn, built: CacheColumns) -> None:
    """Gives the cache a timing that suits this machine. The teacher runs only if no cache nearby has one."""
    identity = built.manifests[column.name].ingredients.teacher_identity
    assert identity
    path = built.folder / TeacherTimings.file_name(identity)
    split = table_split(column.task)
    rows_by_digest = SplitPredictions.read(built, column.name, split).rows_by_digest

    note = TeacherTimings.of(built, identity)
    if note.find(column.device, column.batch_size, rows_by_digest):
        return
    for folder in nearby_caches(built.folder) if column.task.recipe.cache.reuse else []:
        nearby_note = TeacherTimings.of(CacheColumns(folder), identity)
        timing = nearby_note.find(column.device, column.batch_size, rows_by_digest)
        if timing:
            nearby_note.timings = [*note.timings, timing]
            nearby_note.write(path)
            return

    # The order of the digests is as good as a random one.
    input_digests = sorted(rows_by_digest)[: MAX_BATCHES * column.batch_size]
    records = SelectedRecords(column.reader(split), [rows_by_digest[digest] for digest in input_digests])
    batches = list(records.chunks(column.batch_size, 0, 1))
    threads = torch.get_num_threads()
    with explain_out_of_memory(TEACHER_MEMORY_ADVICE):
        predictor = column.predictor
        with using_threads(threads):
            speed = measure_speed(predictor, batches, column.task.metrics_spec, column.device)

    info = getattr(predictor, "info", None) or ModelInfo()
    runtime = info.runtime
    if column.task.recipe.cache.device_map:
        runtime = f"{runtime or 'PyTorch'}, placed by cache.device_map"
    timing = Timing(
        hardware=hardware_name(column.device),
        threads=threads,
        batch_size=column.batch_size,
        input_digests=input_digests[: speed.batches * column.batch_size],
        runtime=runtime,
        speed=speed,
    )
    TeacherTimings(parameters=info.parameters, bytes=info.bytes, timings=[*note.timings, timing]).write(path)
