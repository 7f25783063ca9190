"""`dkd compare --teacher` on a translator whose teacher has predicted a sample of the test set."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from dkd.runs.folder import RunFolder
from dkd.tasks.translation.data import sample
from tests.conftest import Project, dkd

SAMPLE_SIZE = 20


@pytest.fixture(scope="module")
def taught(finished, tmp_path_factory):
    """Returns a finished run whose teacher is the student of `finished`."""
    project = Project(tmp_path_factory.mktemp("taught"))
    sample.write(project.data)
    teacher = [f"teacher.translator={finished.output}", "teacher.model=null", "teacher.beam=1", "loss.nst=0"]
    sizes = ["data.max_pairs=100", "train.steps=20", "decode.beam=1", f"cache.teacher_records={SAMPLE_SIZE}"]
    project("run", *teacher, *sizes, "student.bidirectional=false").ok()
    return project.output


def lines_of(path):
    return path.read_text().splitlines()


def test_every_row_is_tested_against_the_teachers_on_its_sample_as_sacrebleu_does(finished, taught):
    rows = RunFolder(taught).teacher_rows("test")
    assert len(rows) == SAMPLE_SIZE
    Path("gold.txt").write_text((finished.data / "test.de").read_text())

    systems = [("teacher", lines_of(taught / "predictions/teacher/test.de.txt"))]
    for path in (taught / "predictions/test.de.txt", Path("gold.txt")):
        systems.append((path.name, [lines_of(path)[row] for row in rows]))
    metrics = {"BLEU": BLEU(references=[systems[-1][1]])}
    expected = PairedTest(systems, metrics, None, test_type="bs")()[1]["BLEU"]

    result = dkd("compare", taught, "gold.txt", "--teacher", "--json").json
    cells = [system["scores"]["test"]["bleu"] for system in result["systems"]]
    assert result["baseline"] == "teacher"
    assert [cell["mean"] for cell in cells] == pytest.approx([entry.score for entry in expected])
    assert [cell.get("sacrebleu_p") for cell in cells] == [entry.p_value for entry in expected]
    assert cells[2]["low"] > 0

    stored = json.loads((taught / "results.json").read_text())
    assert cells[0]["mean"] == pytest.approx(stored["teacher_scores"]["test"]["bleu"])
    assert result["systems"][0]["costs"]["parameters"] == stored["verdict"]["rows"][0]["parameters"]


def test_every_format_has_the_teachers_row_and_the_size_of_its_sample(taught):
    for table_format in ("text", "markdown", "latex"):
        text = dkd("compare", taught, "--teacher", f"--format={table_format}").ok().out
        assert "a difference from teacher" in text and f"the {SAMPLE_SIZE} of the 37 examples" in text
        assert "examples/s" in text

    rows = list(csv.DictReader(io.StringIO(dkd("compare", taught, "--teacher", "--format=csv").ok().out)))
    assert [(row["run"], bool(row["p"])) for row in rows if row["score"] == "bleu"] == [
        ("teacher", False),
        ("run", True),
    ]
    assert {(row["examples"], row["reference"]) for row in rows} == {(str(SAMPLE_SIZE), "gold")}


def test_without_the_flag_the_whole_split_is_scored_whatever_the_teachers_files_are(taught):
    run = shutil.copytree(taught, Path("copy"))
    (run / "predictions/teacher/test.de.txt").write_text("Eins.\n")
    result = dkd("compare", run, "--json").json
    assert result["splits"]["test"] == {"examples": 37, "split_examples": 37, "reference": "gold", "teacher": None}
    dkd("compare", run, "--teacher").refused("test.de.txt has 1 line,")


def test_a_run_that_lacks_the_teachers_predictions_has_those_of_its_evaluation(taught):
    expected = dkd("compare", taught, "--teacher", "--json").json["systems"][0]["scores"]
    run = shutil.copytree(taught, Path("copy"))
    shutil.rmtree(run / "predictions/teacher")
    dkd("compare", run, "--teacher").refused("no predictions of a teacher")

    dkd("evaluate", run, "--split=test").ok()
    assert dkd("compare", run, "--teacher", "--json").json["systems"][0]["scores"] == expected
    dkd("compare", run, "--teacher", "--split=val").refused("no predictions for val")
