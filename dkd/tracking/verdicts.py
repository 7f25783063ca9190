"""Turns the table that ends a run into MLflow's metrics and tags."""

import json
from collections.abc import Mapping

from dkd.io import digests
from dkd.runs.verdict import Verdict
from dkd.runs.verdict_display import verdict_markdown
from dkd.tracking.store import key_name

SUMMARY_TAG = "verdict"
HEADLINE_TAG = "dkd.headline"
"""The tag that lists, as JSON, the metrics that hold the summary's score. `dkd ui` shows them."""
SPEEDUP = "speedup"

_DESCRIPTION_TAG = "mlflow.note.content"
_DESCRIPTION_DIGEST_TAG = "dkd.description"
"""The digest of the description that dkd last wrote, which tells it from one that the user has edited."""
_MAX_TAG_LENGTH = 5000


def verdict_metrics(verdict: Verdict) -> dict[str, float]:
    """Returns the table's numbers, under names such as `student.BLEU`, `student.BLEU.low` and `teacher.parameters`."""
    metrics: dict[str, float | None] = {}
    for row in verdict.rows:
        for name, score in row.scores.items():
            metrics[f"{row.role}.{name}"] = score.value
            metrics[f"{row.role}.{name}.low"] = score.low
            metrics[f"{row.role}.{name}.high"] = score.high
            metrics[f"{row.role}.{name}.correct"] = score.correct
        metrics[f"{row.role}.examples"] = row.examples
        metrics[f"{row.role}.parameters"] = row.parameters
        metrics[f"{row.role}.bytes"] = row.bytes
        metrics[f"{row.role}.examples_per_second"] = row.examples_per_second

    student_speed = metrics.get("student.examples_per_second")
    teacher_speed = metrics.get("teacher.examples_per_second")
    if student_speed and teacher_speed:
        metrics[SPEEDUP] = student_speed / teacher_speed
    return {key: _rounded(value) for key, value in metrics.items() if value is not None}


def _rounded(value: float) -> float:
    """Keeps four digits of a fraction, since MLflow's table shows every digit that it is given. Counts stay whole."""
    return value if isinstance(value, int) else float(f"{value:.4g}")


def verdict_tags(verdict: Verdict, logged_tags: Mapping[str, str]) -> dict[str, str]:
    """Returns the tags to set, which include the run's description unless the user has written one."""
    tags = {SUMMARY_TAG: verdict.summary, HEADLINE_TAG: json.dumps(_headline_metrics(verdict))}

    logged_description = logged_tags.get(_DESCRIPTION_TAG)
    if logged_description and digests.of_values([logged_description]) != logged_tags.get(_DESCRIPTION_DIGEST_TAG):
        return tags

    description = verdict_markdown(verdict)
    if len(description) > _MAX_TAG_LENGTH:
        description = "The run's table is too long for a description. The artifact results.json has it."
    tags[_DESCRIPTION_TAG] = description
    tags[_DESCRIPTION_DIGEST_TAG] = digests.of_values([description])
    return tags


def _headline_metrics(verdict: Verdict) -> list[str]:
    """Returns the student's and the teacher's metric for the summary's score. A small split's is a count."""
    keys = []
    for row in (verdict.row("student"), verdict.row("teacher")):
        if not row or verdict.metric not in row.scores:
            continue
        is_count = row.scores[verdict.metric].is_count(row.examples)
        keys.append(key_name(f"{row.role}.{verdict.metric}" + (".correct" if is_count else "")))
    return keys
