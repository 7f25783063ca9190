"""The section of a report that shows where a student and its teacher disagree most, for any task."""

import math
import warnings
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from dkd.errors import UserError
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, Table
from dkd.review.runs import Run
from dkd.review.teacher import Teacher
from dkd.runs.verdict import Verdict
from dkd.sdk.data import Record
from dkd.sdk.metrics import Disagreement, MetricsSpec

_EXAMPLES_SHOWN = 10
_CHARACTERS_SHOWN = 800
_TITLE = "Where the student and its teacher disagree most"


def disagreements_section(run: Run, split: str) -> ReportSection | None:
    """Returns the section, or None if the run has no predictions of its teacher's for this split."""
    verdict = Verdict.of(run.folder.results())
    teacher = Teacher("teacher", run.folder, run.task)
    if not verdict or not teacher.has_predicted(split):
        return None

    records, teacher_predictions = teacher.records_and_predictions(split)
    _, all_predictions = run.records_and_predictions(split)
    predictions = [all_predictions[row] for row in teacher.rows(split)]

    metrics_spec = run.task.metrics_spec
    disagreements = metrics_spec.disagreements(records, predictions, teacher_predictions)
    if disagreements is None:
        disagreements = _compare_records(metrics_spec, records, predictions, teacher_predictions, verdict.metric)
    if not disagreements:
        return ReportSection("teacher", _TITLE, f"Their outputs are the same wherever both have one in {split}.")

    largest_first = sorted(disagreements, key=lambda disagreement: -disagreement.size)
    table_rows: list[list[Cell]] = []
    for rank, disagreement in enumerate(largest_first[:_EXAMPLES_SHOWN], start=1):
        for index, (label, text) in enumerate(disagreement.texts.items()):
            table_rows.append([None if index else rank, label, _shorten(text)])

    text = f"The examples of {split} on which the two score furthest apart come first."
    return ReportSection("teacher", _TITLE, text, table=Table(["rank", "from", "text"], table_rows))


def _compare_records(
    metrics_spec: MetricsSpec,
    records: Sequence[Record],
    predictions: Sequence[Any],
    teacher_predictions: Sequence[Any],
    metric: str | None,
) -> list[Disagreement]:
    """Returns the records that the task shows differently for the two models, each with the gap in `metric`.

    The least alike come first, which settles the order of those with equal gaps.
    """
    references = metrics_spec.teacher_references(records, teacher_predictions) or records

    found: list[tuple[float, Disagreement]] = []
    for index, record in enumerate(records):
        student_texts = metrics_spec.show(record, predictions[index])
        teacher_texts = metrics_spec.show(record, teacher_predictions[index])
        # What both have, and have alike, is the input or the right answer. What differs is their output.
        labels = [label for label in student_texts if label in teacher_texts]
        output_labels = [label for label in labels if student_texts[label] != teacher_texts[label]]
        if not output_labels:
            continue

        texts = {label: student_texts[label] for label in labels if label not in output_labels}
        for label in output_labels:
            suffix = "" if label == "student" else f"'s {label}"
            texts[f"teacher{suffix}"] = teacher_texts[label]
            texts[f"student{suffix}"] = student_texts[label]

        student_score = _score_alone(metrics_spec, references[index], predictions[index], metric)
        teacher_score = _score_alone(metrics_spec, references[index], teacher_predictions[index], metric)
        gap = abs(student_score - teacher_score)

        student_words = " ".join(student_texts[label] for label in output_labels).split()
        teacher_words = " ".join(teacher_texts[label] for label in output_labels).split()
        likeness = SequenceMatcher(None, student_words, teacher_words).quick_ratio()
        found.append((likeness, Disagreement(0 if math.isnan(gap) else gap, texts)))

    found.sort(key=lambda pair: pair[0])
    return [disagreement for _, disagreement in found]


def _score_alone(metrics_spec: MetricsSpec, record: Record, prediction: Any, metric: str | None) -> float:
    """Returns one record's score, or NaN if it has none. A score such as a correlation needs several records."""
    try:
        with warnings.catch_warnings(action="ignore"):
            scores = metrics_spec.table_scores([record], [prediction])
            return scores[metric].statistics.value if metric in scores else math.nan
    except (ArithmeticError, ValueError, UserError):
        return math.nan


def _shorten(text: str) -> str:
    """Returns the two ends of a long text, and says how much lies between them."""
    omitted_count = len(text) - _CHARACTERS_SHOWN
    if omitted_count <= 0:
        return text
    half = _CHARACTERS_SHOWN // 2
    return f"{text[:half]} [{omitted_count:,} more characters] {text[-half:]}"
