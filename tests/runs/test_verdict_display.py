"""The table that ends a run reads the same in a terminal, a log file and a model card."""

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from dkd.cli.formatting import evaluation_lines
from dkd.runs.card import card_text
from dkd.runs.folder import RunFolder
from dkd.runs.verdict import Verdict
from dkd.runs.verdict_display import verdict_markdown, verdict_text
from dkd.runs.verdict_wording import cautions_about_rows
from tests.runs.verdicts import replace_verdict, row, verdict, verdict_of_three_examples

EXPECTED_TEXT = """\
on test       teacher              student
------------------------------------------------------
model         google-t5/t5-small   run
BLEU          36.4 (34.9 to 37.9)  33.9 (32.4 to 35.4)
examples      1,000                1,000
parameters    60.5M                60.5M
size on disk  242.0 MB             242.0 MB
examples/s    10.0                 470
runtime       PyTorch fp32         PyTorch fp32
------------------------------------------------------
In brackets: 95% intervals.
Timed on a CPU, batches of 32.

Student: 93% of the teacher's BLEU, 47 times as fast.
! The student is no smaller than its teacher on disk."""


def test_the_terminal_gets_the_table_then_the_summary_and_the_cautions():
    assert verdict_text(verdict()) == EXPECTED_TEXT


def test_a_model_that_is_no_runs_export_is_not_called_a_student():
    outside = verdict(subject="model", rows=[row("teacher", "t5", 36.4, 10), row("student", "opus", 36, 9, note="Hm.")])
    outside.cautions = cautions_about_rows(outside, difference=(-9, 8))
    results = {"samples": [{"student": "Ja."}], "scores": {"test": {"bleu": 36.0}}, "verdict": outside.model_dump()}
    text = "\n".join(evaluation_lines(results))
    assert len(outside.cautions) == 3 and "Scored model: 93%" in text
    assert "student" not in text.lower() and "its teacher" not in text


def test_a_teacher_without_scores_says_why():
    teacher = row("teacher", "clip", 0, None, scores={}, examples=None, note="It cannot translate.")
    lines = verdict_text(verdict(rows=[teacher, row("student", "run", 33.9, 470)])).splitlines()
    assert lines[3].split()[:3] == ["BLEU", "-", "33.9"]
    assert "Teacher: It cannot translate." in lines


@given(st.lists(st.text("ab /-()是\n\x1b", min_size=1, max_size=120), min_size=3, max_size=3))
def test_any_names_fit_in_80_columns_with_no_control_codes(names):
    roles = ["teacher", "initial", "student"]
    rows = [row(role, name, 1234.5, 10, note=name) for role, name in zip(roles, names, strict=True)]
    text = verdict_text(verdict(rows=rows, cautions=names))
    assert max(cell_len(line) for line in text.split("\n")) <= 80
    assert "\x1b" not in text


def test_names_stay_text_in_markdown():
    name = "<img src=x>|\n# [a](b)"
    markdown = verdict_markdown(verdict(rows=[row("student", name, 1, 1, note=name)], cautions=[name], summary=name))
    assert markdown.count(r"\<img src=x\>\| # \[a\](b)") == 4


def test_a_small_split_has_counts_and_no_percentages(finished):
    scores = {split: {"accuracy": 200 / 3, "by_language": {"en": {"accuracy": 200 / 3}}} for split in ("val", "test")}
    small = verdict_of_three_examples()
    terminal = "\n".join(evaluation_lines({"samples": [], "scores": scores, "verdict": small.model_dump()}))
    card = card_text(finished.task(), scores, 1, small)
    assert "val   accuracy 2 of 3" in terminal
    assert "| val | accuracy | 2 of 3 |" in card
    for text in (terminal, card):
        assert "2 of 3 (21% to 94%)" in text
        assert "66.6" not in text
        assert "66.7" not in text


def test_a_finished_run_ends_with_its_table_again_and_its_card_has_it(trained):
    stored = Verdict.of(RunFolder(trained.output).results())
    assert trained("train").ok().out.endswith(verdict_text(stored) + "\n")
    assert verdict_markdown(stored) in (trained.output / "model/README.md").read_text()

    replace_verdict(trained.output, None)
    released_output = trained("train").ok().out
    assert "test  bleu" in released_output
    assert "Student:" not in released_output
