"""MLflow has the table that ends a run, and `dkd ui` opens on its scores."""

import json
import shutil
from pathlib import Path

import pytest

from dkd.review import stores
from dkd.review.scores_view import save_scores_view
from dkd.runs.folder import RunFolder
from dkd.runs.verdict_display import verdict_markdown
from dkd.tracking.sync import FINISHED, RunSync
from dkd.tracking.verdicts import verdict_metrics, verdict_tags
from tests.conftest import dkd
from tests.launching import ROOT
from tests.runs.verdicts import replace_verdict, verdict, verdict_of_three_examples

DESCRIPTION = "mlflow.note.content"


def columns_of_view(store):
    save_scores_view(store, store.experiment)
    view = json.loads(store.client.get_experiment(store.experiment).tags["mlflow.sharedViewState.dkd-scores"])
    return [column.split("`")[1] for column in json.loads(view["state"])["selectedColumns"]]


def test_a_run_has_its_table_as_metrics_columns_and_description(trained):
    replace_verdict(trained.output, None)
    store = stores.import_folders([trained.output], [])
    assert "final.test.bleu" in columns_of_view(store)

    def send(new_verdict):
        replace_verdict(trained.output, new_verdict, teacher_scores={"test": {"bleu": 36.4}})
        sync = RunSync(store, RunFolder(trained.output))
        sync.catch_up(FINISHED)
        return store.client.get_run(sync.id)

    run = send(verdict())
    expected = {"teacher.BLEU": 36.4, "student.BLEU.low": 32.4, "speedup": 47, "final_teacher.test.bleu": 36.4}
    assert {key: run.data.metrics[key] for key in expected} == pytest.approx(expected)
    assert run.data.tags[DESCRIPTION] == verdict_markdown(verdict())
    assert columns_of_view(store)[:2] == ["student.BLEU", "teacher.BLEU"]

    # A run that trains on gets a new description, until the user writes one.
    assert "better now" in send(verdict(summary="better now")).data.tags[DESCRIPTION]
    store.client.set_tag(run.info.run_id, DESCRIPTION, "My notes")
    tags = send(verdict(summary="better still")).data.tags
    assert (tags[DESCRIPTION], tags["verdict"]) == ("My notes", "better still")


def test_a_sweep_has_the_table_of_the_trial_that_is_best_on_validation():
    shutil.unpack_archive(ROOT / "tests/formats/1/sweep.tar.xz", filter="data")
    for name in ("001", "002"):
        replace_verdict(Path("sweep/trials", name), verdict(summary=f"trial {name}"))
    best = json.loads(Path("sweep/results.json").read_text())["ranking"][0]["trials"][0]["name"]

    report = Path(dkd("analyze", "sweep", "tracking.uri=sqlite:///mlflow.db", "--json").json["report"]).read_text()
    assert f'<section id="verdict"><h2>Student: trial {best}.' in report
    assert len(Path("sweep/analysis/speed.csv").read_text().splitlines()) == 4  # A header, the teacher and two trials.

    store = stores.import_folders([Path("sweep")], ["tracking.uri=sqlite:///mlflow.db"])
    runs = store.client.search_runs([store.experiment])
    summaries = {run.info.run_name.split()[0]: run.data.tags["verdict"] for run in runs}
    assert summaries == {"sweep": f"trial {best}", "001": "trial 001", "002": "trial 002"}


def test_a_small_splits_column_is_a_count():
    small = verdict_of_three_examples()
    (key,) = json.loads(verdict_tags(small, {})["dkd.headline"])
    assert verdict_metrics(small)[key] == 2
