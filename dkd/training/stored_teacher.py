"""Reads what a cache knows of the teacher: its predictions, its size and its speed. The teacher never runs here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from dkd.cache.fingerprint import describe_differences
from dkd.cache.format import MANIFEST, Manifest, read_manifest
from dkd.cache.inspection import column_names
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.cache.staging import Staging
from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.sdk.scored_models import ModelInfo, UnscoredTeacher
from dkd.sdk.task import Task
from dkd.training.evaluation import SplitRecords, TeacherReferences
from dkd.training.teacher_predictions import COLUMN_PREFIX, PredictionsColumn, SplitPredictions
from dkd.training.teacher_timings import TeacherTimings, Timing


@dataclass
class StoredTeacher:
    """The teacher of a run, as far as its cache knows it."""

    name: str
    note: str | None = None
    """Why it has no predictions, if it has none."""
    splits: dict[str, SplitPredictions] = field(default_factory=dict)
    references: dict[str, TeacherReferences] = field(default_factory=dict)
    """What stands in for the gold answers, in each split that has none."""
    timings: TeacherTimings = field(default_factory=TeacherTimings)
    timings_file: str | None = None
    is_remote: bool = False

    def timing(self, split: str, device: torch.device, batch_size: int) -> Timing | None:
        """Returns a timing on this split that a student's can be compared with, if there is one."""
        if split not in self.splits:
            return None
        return self.timings.find(device, batch_size, self.splits[split].rows_by_digest)

    def info(self, timing: Timing | None) -> ModelInfo:
        return ModelInfo(self.timings.parameters, self.timings.bytes, timing.runtime if timing else None)


def find_teacher(
    task: Task[Any], cache: CacheColumns | None, splits: Mapping[str, SplitRecords]
) -> StoredTeacher | None:
    """Returns the teacher with its predictions for these splits, or None if the recipe has no teacher.

    `cache` has the recipe's own columns, where they are kept and not where they are staged.
    """
    teacher = task.teacher_spec.scored_teacher()
    if teacher is None:
        return None
    if isinstance(teacher, UnscoredTeacher):
        return StoredTeacher(teacher.name, teacher.reason)
    if not task.recipe.cache.teacher_records:
        return StoredTeacher(teacher.name, "It is not scored, since cache.teacher_records is 0.")

    # A split that is read from the corpus may have other records than the cache's split of that name.
    readers = {split: records for split, records in splits.items() if isinstance(records, JoinedReader)}
    if not cache or not readers:
        return StoredTeacher(teacher.name, "Its predictions are kept in a cache, and no cache has these records.")

    try:
        stored = _read_teacher(PredictionsColumn(task, teacher, cache, torch.device("cpu")), list(readers))
    except (UserError, OSError) as error:
        # The note goes into a model card, which must not have the error's paths.
        log.warning(f"The teacher's predictions cannot be read. {error}")
        return StoredTeacher(teacher.name, "Its predictions cannot be read. `dkd cache RECIPE` repairs them.")

    for split, predicted in stored.splits.items():
        records = readers[split].read(predicted.rows, fields=dict.fromkeys(readers[split].fields, ()))
        references = task.metrics_spec.teacher_references([item.record for item in records], predicted.predictions)
        if references:
            stored.references[split] = dict(zip(predicted.rows, references, strict=True))
    return stored


def _read_teacher(column: PredictionsColumn, splits: list[str]) -> StoredTeacher:
    cache = column.cache
    teacher = StoredTeacher(column.teacher.name, is_remote=column.teacher.is_remote)
    manifests = _find_column(column)
    if manifests:
        ((name, manifest),) = manifests.items()
        predictions_cache = _readable(CacheColumns(cache.folder, manifests, cache.remote))
        teacher.splits = {split: SplitPredictions.read(predictions_cache, name, split) for split in splits}
        identity = manifest.ingredients.teacher_identity or ""
        teacher.timings = TeacherTimings.of(cache, identity)
        teacher.timings_file = TeacherTimings.file_name(identity)
        return teacher

    column.cache = _readable(cache)
    for split in splits:
        predictions = _read_from_other_columns(column, split)
        if predictions:
            teacher.splits[split] = predictions
    where = "to a copy of the cache that you can write" if cache.remote else "if it can write to the cache"
    teacher.note = (
        f"The cache lacks its predictions. `dkd cache RECIPE` adds them {where}, and `dkd evaluate RUN` then shows "
        "its scores and its speed."
    )
    return teacher


def _readable(cache: CacheColumns) -> CacheColumns:
    """Returns the cache, with its indexes on this machine."""
    staging = Staging(cache, stage=None)
    staging.copy_to_node()
    return staging.columns


def _find_column(column: PredictionsColumn) -> dict[str, Manifest]:
    """Returns the stored column's manifest under its name, or nothing if there is not exactly one that fits.

    Without the teacher on this machine, the column's name is not known, so the manifests are compared.
    """
    cache = column.cache
    names = [column.name]
    if not column.has_sources:
        all_names = cache.remote.column_names() if cache.remote else column_names(cache.folder)
        names = [name for name in all_names if name.startswith(COLUMN_PREFIX)]

    fitting = {}
    for name in names:
        if cache.remote:
            manifest = (cache.remote / name).find_manifest()
        else:
            manifest = read_manifest(cache.folder / name) if (cache.folder / name / MANIFEST).exists() else None
        if manifest and not describe_differences(manifest.ingredients, column.wanted):
            fitting[name] = manifest
    return fitting if len(fitting) == 1 else {}


def _read_from_other_columns(column: PredictionsColumn, split: str) -> SplitPredictions | None:
    """Returns the predictions if the recipe's own columns hold them all, as they do for some tasks."""
    # One record shows whether they do, before a large split is read to draw its sample.
    if column.teacher.stored_prediction(column.reader(split).records([0])[0]) is None:
        return None

    samples = []
    for item in column.read(split):
        prediction = column.teacher.stored_prediction(item["record"])
        if prediction is None:
            return None
        samples.append({"row": item["row"], "digest": item["digest"], "prediction": prediction})
    return SplitPredictions.collect(samples)
