"""Brings a teacher's stored predictions into a comparison: as a row, or as the answers of a split that has none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dkd.errors import UserError
from dkd.review.runs import Run
from dkd.runs.folder import TEACHER_PREDICTIONS, RunFolder
from dkd.runs.verdict import Verdict
from dkd.sdk.data import Record
from dkd.sdk.generation.sample import sampler_of
from dkd.sdk.metrics import Statistics
from dkd.training.evaluation_folder import EVALUATION


@dataclass(eq=False)
class Teacher(Run):
    """The teacher whose predictions are in the `folder` of a run or an evaluation. They may be for a sample only."""

    kind = "teacher"

    @property
    def path(self) -> Path:
        return self.folder.path / TEACHER_PREDICTIONS

    @property
    def seed(self) -> None:
        return None

    @property
    def model_name(self) -> str:
        verdict = Verdict.of(self.folder.results())
        row = verdict.row("teacher") if verdict else None
        return row.name if row else f"that of {self.folder.path.name}"

    def costs(self) -> dict[str, Any] | None:
        return self._costs_of("teacher")

    def settings_id(self) -> str:
        return str(self.path)

    def find_predictions(self, file_name: str) -> Path:
        return self.path / file_name

    def has_predicted(self, split: str) -> bool:
        return split in ((self.folder.results() or {}).get("teacher_scores") or {}) or self.gives_the_answers(split)

    def gives_the_answers(self, split: str) -> bool:
        """Returns whether the split has no gold answers, so that the teacher's predictions stand in for them."""
        return split in (self.folder.results() or {}).get("scored_against_teacher", [])

    def rows(self, split: str) -> Sequence[int]:
        """Returns the positions of the split's records that the teacher has predicted."""
        rows = self.folder.teacher_rows(split)
        return range(len(self.references(split))) if rows is None else rows

    def records_and_predictions(self, split: str) -> tuple[list[Record], list[Any]]:
        records = _take(self.references(split), self.rows(split))
        return records, self.task.metrics_spec.read_predictions(self.find_predictions, split, records)


def find_teacher(systems: Sequence[Run]) -> Teacher | None:
    """Returns the teacher of the first system that has a teacher's predictions."""
    for system in systems:
        for folder in system.folders_of_its_data():
            if (folder.path / TEACHER_PREDICTIONS).is_dir():
                return Teacher("teacher", folder, system.task)

            # The teacher's predictions may have come after the run, and then `dkd evaluate RUN` has them.
            evaluation = RunFolder(folder.path / EVALUATION)
            if (evaluation.path / TEACHER_PREDICTIONS).is_dir() and _has_references_of(evaluation, folder):
                return Teacher("teacher", evaluation, system.task)
    return None


def _has_references_of(evaluation: RunFolder, run: RunFolder) -> bool:
    splits = (evaluation.results() or {}).get("scores", {})
    return all(evaluation.references(split) == run.references(split) for split in splits)


def require_teacher(systems: Sequence[Run]) -> Teacher:
    """Returns what `find_teacher` does, or else says why the first system has no teacher's predictions."""
    teacher = find_teacher(systems)
    if teacher:
        return teacher

    folder = systems[0].folders_of_its_data()[0]
    verdict = Verdict.of(folder.results())
    row = verdict.row("teacher") if verdict else None
    if row and row.note:
        reason = row.note
    elif verdict:
        reason = "It has no teacher that can be scored."
    else:
        reason = "An earlier release of dkd wrote it. `dkd cache RECIPE` and then `dkd evaluate RUN` add them."
    raise UserError(
        f"{folder.path} has no predictions of a teacher. {reason} "
        "Or leave out --teacher, and give a model's hub name or folder as the first system."
    )


@dataclass(frozen=True)
class ScoredSplit:
    """Every system's scores on the same examples of one split."""

    statistics: dict[Run, dict[str, Statistics]]
    """The scores of each system, by metric. A teacher that supplies the answers is not among the systems."""
    examples: int
    split_examples: int
    reference: Literal["gold", "teacher"] = "gold"
    teacher: str | None = None

    def description(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "statistics"}


def score_split(systems: Sequence[Run], split: str) -> ScoredSplit:
    """Scores each system on a split, or on the teacher's sample of it if the teacher is a row or gives the answers."""
    listed_teacher = next((system for system in systems if isinstance(system, Teacher)), None)
    outputs = {system: system.records_and_predictions(split) for system in systems if system is not listed_teacher}
    first_system = next(iter(outputs))
    metrics_spec = first_system.task.metrics_spec
    split_examples = metrics_spec.count_examples(outputs[first_system][0])

    if listed_teacher:
        if not listed_teacher.has_predicted(split):
            raise UserError(f"{listed_teacher.path} has no predictions for {split}. Choose another --split.")
        return _score_beside_teacher(listed_teacher, outputs, split, split_examples, is_a_row=True)

    teacher = find_teacher(systems)
    if teacher and teacher.gives_the_answers(split):
        return _score_beside_teacher(teacher, outputs, split, split_examples, is_a_row=False)

    outputs = _paired(outputs, split)
    statistics = {system: system.task.metrics_spec.statistics(*output) for system, output in outputs.items()}
    return ScoredSplit(statistics, split_examples, split_examples)


def _score_beside_teacher(
    teacher: Teacher,
    outputs: dict[Run, tuple[list[Record], list[Any]]],
    split: str,
    split_examples: int,
    *,
    is_a_row: bool,
) -> ScoredSplit:
    """Scores the systems' `outputs`, which are records with their predictions, on the teacher's records."""
    rows = teacher.rows(split)
    split_length = len(teacher.references(split))
    teacher_records, teacher_predictions = teacher.records_and_predictions(split)
    gives_the_answers = teacher.gives_the_answers(split)

    def statistics_of(system: Run, records: list[Record], predictions: list[Any]) -> dict[str, Statistics]:
        metrics_spec = system.task.metrics_spec
        if gives_the_answers:
            records = metrics_spec.teacher_references(records, teacher_predictions) or records
        return metrics_spec.statistics(records, predictions)

    # Each system keeps its own records, so that a difference in them still shows in its statistics.
    taken: dict[Run, tuple[list[Record], list[Any]]] = {teacher: (teacher_records, teacher_predictions)}
    for system, (all_records, all_predictions) in outputs.items():
        if len(all_records) != split_length:
            raise _different_data(teacher, system, split)
        taken[system] = (_take(all_records, rows), _take(all_predictions, rows))
    taken = _paired(taken, split)

    teacher_statistics = statistics_of(teacher, *taken[teacher])
    teacher_data = {score.data for score in teacher_statistics.values()}

    statistics: dict[Run, dict[str, Statistics]] = {}
    if is_a_row and not gives_the_answers:
        # A score such as KL would measure the teacher against itself.
        statistics[teacher] = {metric: score for metric, score in teacher_statistics.items() if not score.teacher}

    for system in outputs:
        statistics[system] = statistics_of(system, *taken[system])

        # A teacher that gives the answers is no row, so nothing else would notice that it answered other inputs.
        system_data = {score.data for score in statistics[system].values()}
        if gives_the_answers and system_data.isdisjoint(teacher_data):
            raise _different_data(teacher, system, split)

    examples = teacher.task.metrics_spec.count_examples(teacher_records)
    reference: Literal["gold", "teacher"] = "teacher" if gives_the_answers else "gold"
    return ScoredSplit(statistics, examples, split_examples, reference, teacher.model_name)


def _paired(
    outputs: dict[Run, tuple[list[Record], list[Any]]], split: str
) -> dict[Run, tuple[list[Record], list[Any]]]:
    """Returns the outputs with only the texts that every system wrote, where a task writes them for a sample."""
    sampler = sampler_of(next(iter(outputs)).task.student_spec)
    if not sampler:
        return outputs
    paired = sampler.pair([predictions for _, predictions in outputs.values()], split)
    return {system: (outputs[system][0], predictions) for system, predictions in zip(outputs, paired, strict=True)}


def _different_data(teacher: Teacher, system: Run, split: str) -> UserError:
    return UserError(
        f"{teacher.folder.path} and {system.path} were scored on different data: {split} is not the same in both. "
        "Compare runs that have the same test files."
    )


def _take(items: Sequence[Any], rows: Sequence[int]) -> list[Any]:
    return [items[row] for row in rows]
