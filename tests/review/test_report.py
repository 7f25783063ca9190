"""A report opens with the student beside its teacher."""

import csv
import json
import re
from pathlib import Path

import numpy as np

from dkd.review import verdict_report
from dkd.review.curves import _teacher_levels
from dkd.review.disagreements import _compare_records
from dkd.review.runs import Run
from dkd.runs.folder import RunFolder
from dkd.sdk.metrics import MetricsSpec, Statistics, TableScore
from tests.conftest import dkd
from tests.runs.verdicts import replace_verdict, row, verdict


def test_the_report_has_the_table_the_plot_the_disagreements_and_every_curve(trained):
    run = trained.output
    references = trained.lines("test.de")
    student_lines = list(references)
    student_lines[7] = "<b>ganz anders</b>"
    student_lines[20] += " ja"
    student_lines[21] = "not among the teacher's rows"
    (run / "predictions/test.de.txt").write_text("\n".join(student_lines) + "\n")

    teacher_rows = [3, 7, 20, 30]
    (run / "predictions/teacher").mkdir(exist_ok=True)
    (run / "predictions/teacher/test.de.txt").write_text("".join(f"{references[index]}\n" for index in teacher_rows))
    (run / "predictions/teacher/test.rows.json").write_text(json.dumps(teacher_rows))
    replace_verdict(run, verdict(), teacher_scores={"test": {"bleu": 100.0}, "val": {"bleu": 90.0}})

    page = Path(dkd("analyze", run, "--json").json["report"])
    html = page.read_text()
    assert re.findall(r'<section id="(\w+)">', html)[:5] == ["verdict", "speed", "teacher", "scores", "validation"]
    assert "47 times as fast" in html
    assert "no smaller than its teacher" in html
    assert "<b>" not in html

    with (page.parent / "teacher.csv").open(encoding="utf-8-sig") as file:
        shown = [(line["from"], line["text"]) for line in csv.DictReader(file)]
    assert [text for label, text in shown if label == "student"] == [student_lines[7], student_lines[20]]
    assert [text for label, text in shown if label == "teacher"] == [references[7], references[20]]

    curves = (page.parent / "validation.svg").read_text()
    assert all(f">{text}<" in curves for text in ("bleu", "bleu_lc_tok", "chrf", "teacher"))


def test_a_teacher_of_one_language_has_no_line_among_averages_of_several(finished):
    run = Run("run", RunFolder(finished.output), finished.task())
    results = {
        "scores": {"val": {"accuracy": 40.0, "by_language": {"en": 50.0, "de": 30.0}}},
        "teacher_scores": {"val": {"accuracy": 60.0, "by_language": {"en": 60.0}}},
    }
    assert _teacher_levels(run, results) == {"by_language.en": 60}


def points_in(section):
    """Returns the position of each model's marker in a section's plot."""
    lines = section.figure.axes[0].lines
    return [tuple(line.get_xydata()[0]) for line in lines if line.get_marker() in ("o", "D")]


def test_several_runs_share_a_plot_unless_they_cannot_be_compared():
    teacher = verdict().row("teacher")
    verdicts = {
        "released": None,
        "a": verdict(),
        "b": verdict(rows=[teacher, row("student", "b", 30, 900)]),
        "on a GPU": verdict(device="a GPU"),
        "news": verdict(split="news"),
    }
    table, plot = verdict_report.sections(verdicts)
    assert table.text == "This is the table of the run “a”."
    assert points_in(plot) == [(10, 36.4), (470, 33.9), (900, 30)]
    assert [line[0] for line in plot.table.rows] == ["teacher", "a", "b"]
    for reason in ("such a table: released.", "another device: on a GPU.", "another way: news."):
        assert reason in plot.text
    assert list(verdict_report.sections({"released": None})) == []


def test_students_that_were_not_timed_are_plotted_by_size():
    _, plot = verdict_report.sections({"trial": verdict(rows=[row("student", "a", 30, None, parameters=2_000_000)])})
    assert (plot.title, points_in(plot)) == ("BLEU against size", [(2, 30)])


class ScoreOfSeveral(MetricsSpec):
    """Has a score that a single record lacks, as a correlation is."""

    def higher_is_better(self):
        return {"r": True}

    def statistics(self, records, predictions):
        return {"r": Statistics(np.ones((len(records), 1)), lambda rows: 1 / (len(rows) - 1), "")}

    def table_scores(self, records, predictions):
        return {"r": TableScore(self.statistics(records, predictions)["r"])}


def test_without_a_score_for_one_record_the_least_alike_outputs_come_first():
    records = [{"id": index} for index in range(3)]
    found = _compare_records(ScoreOfSeveral(), records, ["a b", "a b", "a b"], ["a b", "a c", "x y"], "r")
    assert [disagreement.texts for disagreement in found] == [
        {"id": "2", "teacher": "x y", "student": "a b"},
        {"id": "1", "teacher": "a c", "student": "a b"},
    ]
