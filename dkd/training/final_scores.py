"""Scores a finished model as its users will load it, and compares it with its teacher in the table that ends a run."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.config.recipe import Train
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import PREDICTIONS, TEACHER_PREDICTIONS, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.metrics import Scores
from dkd.sdk.models.exports import MODEL
from dkd.sdk.nn.precision import Precision
from dkd.sdk.predictor import Predictor
from dkd.sdk.scored_models import ModelInfo
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import weight_memory_budget
from dkd.training.evaluation import Evaluation, SelectedRecords, SplitRecords, evaluate, predict, validation_dtype
from dkd.training.sampling import choose_sample, evaluate_with_sample, sample_size
from dkd.training.speed import MAX_BATCHES, MAX_SECONDS, Speed, describe_conditions, measure_speed, using_threads
from dkd.training.stored_teacher import find_teacher
from dkd.training.table import Contender, TableSplit, count_small_splits, make_verdict
from dkd.training.teacher_predictions import table_split
from dkd.weights import on_demand, placement
from dkd.weights.on_demand import WeightLoader

_TIMING_SHARE = 0.2
"""A model's timing takes about this share of the time that the teacher's took, or else that its own scoring took."""
_STREAMED_NOTE = "It is not timed, since its weights are too large to be loaded at once here."
_REMOTE_TEACHER_NOTE = "It runs on a server, and not on this device, so its size and speed are not given."
_UNTIMED_TEACHER_NOTE = (
    "It was not timed on this kind of machine. `dkd cache RECIPE` here does that, and `dkd evaluate RUN` then shows "
    "its speed."
)


@dataclass(frozen=True)
class InitialStudent:
    """A student before training, which had pretrained weights."""

    name: str
    build: Callable[[], tuple[StudentModel, WeightLoader]]
    """Returns it weightless, with a loader of its weights. Every rank calls it, and all raise any `UserError`."""
    precision: Precision


def score_model(
    task: Task[Any],
    model: Path | str,
    splits: dict[str, SplitRecords],
    output: RunFolder,
    ranks: Ranks,
    cache: CacheColumns | None = None,
    initial: InitialStudent | None = None,
) -> dict[str, Any]:
    """Scores a model, and writes its predictions, the teacher's and their references to `output`. Every rank calls it.

    Args:
        task: The task that scores it.
        model: A run's export as a `Path`, or else the name of any model that the task can load.
        splits: The records of each split to score.
        output: The folder to write into.
        ranks: The job's ranks.
        cache: The cache that the splits are from, if any. The teacher's predictions are looked for there.
        initial: The model before its training, if the table should have a row for that.

    Returns:
        These entries of `results.json`: `scores`, `samples` of the first split, `teacher_scores`,
        `scored_against_teacher` and `verdict`.
    """
    return _FinalScoring(task, model, splits, output, ranks, cache).run(initial)


class _FinalScoring:
    """Does the work of `score_model`, whose arguments it takes."""

    def __init__(
        self,
        task: Task[Any],
        model: Path | str,
        splits: dict[str, SplitRecords],
        output: RunFolder,
        ranks: Ranks,
        cache: CacheColumns | None,
    ) -> None:
        self.task = task
        self.model = model
        self.splits = splits
        self.output = output
        self.ranks = ranks
        self.batch_size = task.student_spec.eval_batch_size
        self.memory_budget = weight_memory_budget(task.recipe.train, ranks.device)
        self.scoring_seconds = 0.0

        self.split = table_split(task) if table_split(task) in splits else next(iter(splits))
        with Progress.expected():
            self.teacher = ranks.on_main(lambda: find_teacher(task, cache, splits))
        self.references = self.teacher.references if self.teacher else {}
        self.samples = ranks.on_main(lambda: _choose_samples(task, splits, cache))

        # Every row of the table is scored on the records that the teacher has predicted, and timed as the teacher was.
        self.predicted = self.teacher.splits.get(self.split) if self.teacher else None
        student_rows = self.samples[self.split] or range(len(splits[self.split]))
        self.rows: Sequence[int] = self.predicted.rows if self.predicted else student_rows
        self.timing = ranks.on_main(
            lambda: self.teacher.timing(self.split, ranks.device, self.batch_size) if self.teacher else None
        )
        self.threads = self.timing.threads if self.timing and ranks.device.type == "cpu" else torch.get_num_threads()

    def run(self, initial: InitialStudent | None) -> dict[str, Any]:
        ranks = self.ranks
        evaluations, student = self._score_student()
        teacher_scores = ranks.on_main(lambda: self._write_predictions(evaluations))

        contenders = [self._teacher_contender()] if self.teacher else []
        if initial:
            release_memory()
            contenders.append(self._initial_contender(initial, student.info))
        contenders.append(student)

        was_chosen_on_split = isinstance(self.model, Path) and self.task.recipe.train.export == "best"
        split = TableSplit(
            name=self.split,
            records=evaluations[self.split].records,
            rows=self.rows,
            references=self.references.get(self.split),
            chose_the_checkpoint=was_chosen_on_split and self.split == self.task.data_spec.splits.validation,
        )
        conditions = describe_conditions(ranks.device, self.threads, self.batch_size)
        verdict = ranks.on_main(lambda: make_verdict(self.task.metrics_spec, split, contenders, conditions))
        verdict.small_splits = ranks.on_main(
            lambda: count_small_splits(self.task.metrics_spec, evaluations, self.references)
        )
        return {
            "scores": {name: evaluation.scores for name, evaluation in evaluations.items()},
            "samples": next(iter(evaluations.values())).samples,
            "teacher_scores": teacher_scores,
            "scored_against_teacher": list(self.references),
            "verdict": verdict.model_dump(),
        }

    def _score_student(self) -> tuple[dict[str, Evaluation], Contender]:
        """Loads the model, scores it on every split, and times it."""
        ranks = self.ranks
        student_spec = self.task.student_spec
        is_streamed = _should_stream(self.model, self.task.recipe.train, self.memory_budget)
        with ranks.together(), placement.streaming(self.memory_budget) if is_streamed else nullcontext():
            if isinstance(self.model, Path):
                predictor = student_spec.load_export(self.model, ranks.device)
            else:
                predictor = student_spec.load_any(self.model, ranks.device)

        start = time.perf_counter()
        evaluations = {}
        for split, records in self.splits.items():
            references = self.references.get(split)
            sample = self.samples[split]
            if sample:
                evaluation = evaluate_with_sample(self.task, predictor, split, records, sample, ranks, references)
            else:
                evaluation = evaluate(self.task, nullcontext(predictor), split, records, ranks, references)
            evaluations[split] = evaluation
        self.scoring_seconds = time.perf_counter() - start

        predictions = [evaluations[self.split].predictions[row] for row in self.rows]
        info = ranks.on_main(lambda: _describe(predictor, self.model))
        is_outside = isinstance(self.model, str)
        student = Contender("student", _display_name(self.model), predictions, info, is_outside=is_outside)
        self._time(student, predictor, is_streamed=is_streamed)
        return evaluations, student

    def _write_predictions(self, evaluations: dict[str, Evaluation]) -> dict[str, Scores] | None:
        """Writes the model's and the teacher's predictions with their references, and returns the teacher's scores."""
        metrics_spec = self.task.metrics_spec
        for split, evaluation in evaluations.items():
            metrics_spec.write_predictions(self.output.path / PREDICTIONS, split, evaluation.predictions)
            self.output.write_references(split, evaluation.records)

        self.output.forget_teacher_predictions()
        scores = {}
        for split, predicted in self.teacher.splits.items() if self.teacher else ():
            records = evaluations[split].records
            metrics_spec.write_predictions(self.output.path / TEACHER_PREDICTIONS, split, predicted.predictions)
            if len(predicted.rows) < len(records):
                self.output.write_teacher_rows(split, predicted.rows)
            if split not in self.references:
                scores[split] = metrics_spec.score([records[row] for row in predicted.rows], predicted.predictions)
        return scores or None

    def _teacher_contender(self) -> Contender:
        teacher = self.teacher
        assert teacher
        contender = Contender("teacher", _display_name(teacher.name), info=teacher.info(self.timing))
        if not self.predicted:
            contender.notes.append(teacher.note or f"The cache has none of its predictions for {self.split}.")
            return contender

        contender.predictions = self.predicted.predictions
        if self.timing:
            contender.speed = self.timing.speed
            contender.speed_file = teacher.timings_file
        elif teacher.is_remote:
            contender.notes.append(_REMOTE_TEACHER_NOTE)
        elif self.split == table_split(self.task):
            contender.notes.append(_UNTIMED_TEACHER_NOTE)
        else:
            contender.notes.append(f"It is timed on {table_split(self.task)} only.")
        return contender

    def _initial_contender(self, initial: InitialStudent, export_info: ModelInfo) -> Contender:
        """Has the student before training predict the table's records, and times it."""
        ranks = self.ranks
        contender = Contender("initial", _display_name(initial.name))
        try:
            with Progress.expected():
                student, fp32_weights = initial.build()
        except UserError as error:
            # The note goes into a model card, which must not have the error's paths.
            log.warning(f"The student before training cannot be scored. {error}")
            contender.notes.append("It is not scored, since its weights could not be loaded again.")
            return contender

        dtype = validation_dtype(student, initial.precision, ranks.device)
        memory_budget = self.memory_budget if _may_stream(self.task.recipe.train) else math.inf

        def load_weight(name: str) -> torch.Tensor:
            return on_demand.cast_if_float(student.stored_weight(fp32_weights(name)), dtype)

        reader = self.splits[self.split]
        assert isinstance(reader, JoinedReader)
        records = SelectedRecords(reader, self.rows)
        with on_demand.materialized(student.eval(), load_weight, ranks.device, memory_budget, dtype):
            predictor = student.final_predictor()
            label = f"{self.split}, before training"
            _, contender.predictions = predict(self.task, nullcontext(predictor), label, records, ranks)

            # Its size is the export's, which lacks the parts that only training needs.
            runtime = (getattr(predictor, "info", None) or ModelInfo.of(student)).runtime
            contender.info = ModelInfo(export_info.parameters, export_info.bytes, runtime)
            is_streamed = ranks.max_over_ranks(on_demand.parameter_bytes(student) > memory_budget)
            self._time(contender, predictor, is_streamed=bool(is_streamed))
        return contender

    def _time(self, contender: Contender, predictor: Predictor, *, is_streamed: bool) -> None:
        """Gives the contender its speed. The other ranks sleep meanwhile, and so leave the cores free."""
        if is_streamed:
            contender.notes.append(_STREAMED_NOTE)
            return

        if self.timing:
            min_seconds = _TIMING_SHARE * min(self.timing.speed.seconds, MAX_SECONDS)
            max_seconds = math.inf
        else:
            min_seconds = 0
            max_seconds = min(_TIMING_SHARE * self.scoring_seconds, MAX_SECONDS)

        def measure() -> Speed:
            batches = self._batches_to_time()
            metrics_spec = self.task.metrics_spec
            with using_threads(self.threads):
                return measure_speed(
                    predictor,
                    batches,
                    metrics_spec,
                    self.ranks.device,
                    min_seconds=min_seconds,
                    max_seconds=max_seconds,
                )

        contender.speed = self.ranks.on_main(measure)

    def _batches_to_time(self) -> list[list[Record]]:
        records = self.splits[self.split]
        if not isinstance(records, JoinedReader):
            return list(islice(records.chunks(self.batch_size, 0, 1), MAX_BATCHES))

        if self.timing and self.predicted:
            rows_by_digest = self.predicted.rows_by_digest
            rows = [rows_by_digest[digest] for digest in self.timing.input_digests if digest in rows_by_digest]
        else:
            # A split may be sorted, and a slow model is timed on the first batches only.
            rows = np.random.default_rng(0).permutation(len(records))[: MAX_BATCHES * self.batch_size].tolist()
        return list(SelectedRecords(records, rows).chunks(self.batch_size, 0, 1))


def _choose_samples(
    task: Task[Any], splits: dict[str, SplitRecords], cache: CacheColumns | None
) -> dict[str, list[int] | None]:
    """Returns the positions in each split for which the model writes text, or None where those are all of them."""
    with Progress.expected():
        size = sample_size(task, cache)
    return {split: choose_sample(task, records, size) for split, records in splits.items()}


def _may_stream(train: Train) -> bool:
    """Only ZeRO-3 or a limit on the gathered weights suggests that the student may not fit on one rank."""
    return train.zero_stage == 3 or train.max_gathered is not None


def _should_stream(model: Path | str, train: Train, memory_budget: int) -> bool:
    """Returns whether an export's weights should stay in their files, and be loaded as they are read."""
    if not isinstance(model, Path) or not _may_stream(train):
        return False
    file_bytes = sum(path.stat().st_size for path in model.rglob("*") if path.is_file())
    return 2 * file_bytes > memory_budget  # An export in 16 bits may be loaded in 32.


def _describe(predictor: Predictor, model: Path | str) -> ModelInfo:
    """Returns what the predictor says of its model. What it does not say is read from the model's files."""
    info = getattr(predictor, "info", None)
    if info is None:
        info = ModelInfo.of(predictor) if isinstance(predictor, torch.nn.Module) else ModelInfo()

    parameters = info.parameters or _count_stored_weights(Path(model))
    return ModelInfo(parameters, info.bytes or ModelInfo.bytes_on_disk(model), info.runtime)


def _count_stored_weights(folder: Path) -> int | None:
    """Returns how many numbers a folder's safetensors files hold, from their headers, or None if it has none."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return total or None


def _display_name(model: Path | str) -> str:
    """Returns a hub name as it is, and a folder's last name, since a model card must not show a machine's paths."""
    path = Path(model)
    if isinstance(model, str) and not model.startswith(("/", ".", "~")) and not path.exists():
        return model
    path = path.absolute()
    return path.parent.name if path.name == MODEL else path.name
