"""Makes the table that ends a run from each model's predictions, size and speed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dkd.runs.verdict import FEW_EXAMPLES, Role, Row, Verdict
from dkd.runs.verdict_wording import cautions_about_rows, summary_line
from dkd.sdk.data import Record
from dkd.sdk.metrics import MetricsSpec
from dkd.sdk.scored_models import ModelInfo
from dkd.training.evaluation import Evaluation, TeacherReferences
from dkd.training.intervals import ResampledScore
from dkd.training.speed import Speed


@dataclass
class Contender:
    """One of the table's models, before it is scored."""

    role: Role
    name: str
    predictions: list[Any] | None = None
    """Its predictions for the table's records, if it has any."""
    info: ModelInfo = field(default_factory=ModelInfo)
    speed: Speed | None = None
    speed_file: str | None = None
    """The name of the cache's file that holds the speed, if that was measured earlier."""
    notes: list[str] = field(default_factory=list)
    is_outside: bool = False
    """Whether it has the student's role without being a run's own export, as a hub model does."""


@dataclass(frozen=True)
class TableSplit:
    """The split that the table is about."""

    name: str
    records: Sequence[Record]
    rows: Sequence[int]
    """The positions of the records that the contenders have predicted."""
    references: TeacherReferences | None = None
    chose_the_checkpoint: bool = False


@dataclass(frozen=True)
class RightAnswers:
    correct: int
    examples: int

    def __str__(self) -> str:
        return f"{self.correct} of {self.examples}"


def make_verdict(
    metrics_spec: MetricsSpec, split: TableSplit, contenders: Sequence[Contender], conditions: str
) -> Verdict:
    """Scores the contenders, one of which is the student. `conditions` says what their speeds were measured on."""
    records = [(split.references or split.records)[row] for row in split.rows]
    examples = metrics_spec.count_examples(records)

    scores: dict[Role, dict[str, ResampledScore]] = {}
    for contender in contenders:
        if contender.role == "teacher" and split.references:
            contender.notes.append("Its predictions stand in for the gold answers, so it has no scores.")
        else:
            scores[contender.role] = _score(metrics_spec, contender, records, examples)

    student_scores = scores["student"]
    teacher_scores = scores.get("teacher", {})
    shared_names = [name for name in student_scores if name in teacher_scores]
    metric = next(iter(shared_names or student_scores), None)

    verdict = Verdict(
        split=split.name,
        metric=metric,
        higher_is_better=student_scores[metric].higher_is_better if metric else True,
        reference="teacher" if split.references else "gold",
        device=conditions,
        rows=[_row(contender, scores.get(contender.role, {}), examples) for contender in contenders],
        subject="model" if any(contender.is_outside for contender in contenders) else "student",
        summary="",
    )
    verdict.summary = summary_line(verdict)

    difference = None
    if metric and metric in teacher_scores:
        difference = student_scores[metric].interval_of_difference(teacher_scores[metric])
    verdict.cautions = cautions_about_rows(verdict, difference)

    if len(records) < len(split.records):
        verdict.cautions.append(
            f"Every row is scored on the same sample: {examples:,} of the "
            f"{metrics_spec.count_examples(split.records):,} examples in {split.name}."
        )
    if split.chose_the_checkpoint and metric:
        verdict.cautions.append(
            f"The checkpoint was chosen on {split.name}, so the student's scores flatter it. List a test set in "
            "data.test."
        )
    verdict.cautions += _timing_cautions(verdict, contenders)
    return verdict


def _score(
    metrics_spec: MetricsSpec, contender: Contender, records: Sequence[Record], examples: int
) -> dict[str, ResampledScore]:
    """Returns the contender's scores, and notes any that it cannot have."""
    if contender.predictions is None:
        return {}

    table_scores = metrics_spec.table_scores(records, contender.predictions)
    if not table_scores:
        contender.notes.append("It has no scores, since the split has no answers to score against.")

    scores = {}
    for name, table_score in table_scores.items():
        if contender.role == "teacher" and table_score.statistics.teacher:
            continue  # The teacher would be measured against itself.
        value = table_score.statistics.value
        if math.isfinite(value):
            scores[name] = ResampledScore(table_score, examples)
        else:
            contender.notes.append(f"Its {name} is {value}.")
    return scores


def _row(contender: Contender, scores: dict[str, ResampledScore], examples: int) -> Row:
    return Row(
        role=contender.role,
        name=contender.name,
        scores={name: score.score() for name, score in scores.items()},
        examples=None if contender.predictions is None else examples,
        parameters=contender.info.parameters,
        bytes=contender.info.bytes,
        examples_per_second=contender.speed.examples_per_second if contender.speed else None,
        runtime=contender.info.runtime,
        note=" ".join(contender.notes) or None,
    )


def _timing_cautions(verdict: Verdict, contenders: Sequence[Contender]) -> list[str]:
    cautions = []
    for contender in contenders:
        if not contender.speed or not contender.speed.was_busy or contender.role == "initial":
            continue
        remedy = f"`dkd evaluate {'MODEL' if contender.is_outside else 'RUN'}` times it again."
        if contender.speed_file:
            remedy = f"`dkd cache RECIPE` times it again once the cache's {contender.speed_file} is deleted."
        cautions.append(f"Other programs slowed the {verdict.label(contender.role)} while it was timed. {remedy}")
    return cautions


def count_small_splits(
    metrics_spec: MetricsSpec, evaluations: Mapping[str, Evaluation], references: Mapping[str, TeacherReferences]
) -> dict[str, Row]:
    """Returns the student's row for each split that is so small that its right answers are shown as a count."""
    rows = {}
    for split, evaluation in evaluations.items():
        records, predictions = _scored_examples(evaluation, references.get(split))
        examples = metrics_spec.count_examples(records)
        if examples >= FEW_EXAMPLES:
            continue

        student = Contender("student", "", predictions)
        scores = _score(metrics_spec, student, records, examples)
        if any(score.correct is not None for score in scores.values()):
            rows[split] = _row(student, scores, examples)
    return rows


def count_right_answers(
    metrics_spec: MetricsSpec, evaluation: Evaluation, references: TeacherReferences | None
) -> dict[str, RightAnswers]:
    """Returns those of a split's scores that the table would show as counts, by name. A large split has none."""
    records, predictions = _scored_examples(evaluation, references)
    examples = metrics_spec.count_examples(records)
    if examples >= FEW_EXAMPLES:
        return {}

    counts = {}
    for name, table_score in metrics_spec.table_scores(records, predictions).items():
        score = ResampledScore(table_score, examples)
        if score.correct is not None and score.examples < FEW_EXAMPLES:
            counts[name] = RightAnswers(score.correct, score.examples)
    return counts


def _scored_examples(evaluation: Evaluation, references: TeacherReferences | None) -> tuple[list[Record], list[Any]]:
    """Returns the records that a split is scored on, and their predictions."""
    records_by_position = references or dict(enumerate(evaluation.records))
    predictions = [evaluation.predictions[position] for position in records_by_position]
    return list(records_by_position.values()), predictions
