"""The line that sums a run up, and its cautions."""

import pytest

from dkd.runs.verdict import Row, Score, Verdict
from dkd.runs.verdict_wording import cautions_about_rows, summary_line


def row(role, bleu, speed=None, parameters=None, examples=1000):
    scores = {} if bleu is None else {"BLEU": Score(value=bleu, low=bleu - 1, high=bleu + 1)}
    return Row(role=role, name=role, scores=scores, examples=examples, examples_per_second=speed, parameters=parameters)


def verdict(*rows, **fields):
    return Verdict(split="test", metric="BLEU", device="a CPU", rows=list(rows), summary="", **fields)


@pytest.mark.parametrize(
    ("teacher", "student", "summary"),
    [
        (row("teacher", 40, 10), row("student", 37.2, 470), "93% of the teacher's BLEU, 47 times as fast"),
        (row("teacher", 40, 10), row("student", 39.99, 11), "99% of the teacher's BLEU, about as fast"),
        (row("teacher", 40, 10), row("student", 44, 4), "110% of the teacher's BLEU, 2.5 times as slow"),
        (row("teacher", 0.5), row("student", 20, 4), "BLEU 20.0 against the teacher's 0.500"),
        (row("teacher", None), row("student", 20, 4), "BLEU 20.0, with no teacher's score to compare"),
    ],
)
def test_the_summary(teacher, student, summary):
    assert summary_line(verdict(teacher, student)) == summary


def test_no_share_is_given_of_a_score_where_lower_is_better():
    summary = summary_line(verdict(row("teacher", 10), row("student", 20), higher_is_better=False))
    assert summary == "BLEU 20.0 against the teacher's 10.0 (lower is better)"


@pytest.mark.parametrize(
    ("others", "difference", "phrases"),
    [
        ([row("student", 37, 470, 10)], (-4, -2), []),
        ([row("student", 37, 11, 99)], (-4, -2), ["no smaller", "no faster"]),
        ([row("student", 37, 470, 10, examples=3)], (-4, -2), ["only 3 examples"]),
        ([row("student", 37, 470, 10)], (-8, 2), ["too few to tell the student from its teacher"]),
        ([row("student", 40, 470, 10)], (-1, 1), []),
        ([row("initial", 38), row("student", 37, 470, 10)], (-4, -2), ["no better than it was before training"]),
    ],
)
def test_the_cautions(others, difference, phrases):
    cautions = cautions_about_rows(verdict(row("teacher", 40, 10, 100), *others), difference)
    assert all(phrase in caution for phrase, caution in zip(phrases, cautions, strict=True))
