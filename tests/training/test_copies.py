"""A run or a sweep that was copied or moved works where it is, and leaves the old place alone."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from dkd.sdk.registry import load_task
from dkd.sweeps.record import SweepRecord
from dkd.sweeps.sweep import Sweep
from dkd.tasks.translation.data import sample
from tests.conftest import Project, column, contents, dkd
from tests.formats.test_later_keys import unpack


def steps_by_name(database):
    """Returns the name of each MLflow run in the database, with the number of losses that it has logged."""
    client = MlflowClient(f"sqlite:///{Path(database).resolve()}")
    experiment = client.get_experiment_by_name("dkd")
    step_counts = []
    for run in client.search_runs([experiment.experiment_id]):
        losses = client.get_metric_history(run.info.run_id, "loss")
        step_counts.append((run.info.run_name, len(losses)))
    return sorted(step_counts)


def test_a_copy_is_extended_in_its_own_folder_as_its_own_mlflow_run(cached):
    tracked = "tracking.uri=sqlite:///mlflow.db"
    cached("train", "output=a", "train.steps=2", tracked).ok()
    before = contents(Path("a"))
    for name in ("b", "c"):
        shutil.copytree("a", name)
    dkd("train", "b/recipe.yaml", "train.steps=3", "--ranks=1").ok()
    cached("train", "output=c", "train.steps=4", tracked).ok()
    assert (contents(Path("a")), column(Path("b"), "step")) == (before, [1, 2, 3])
    Path("a").rename("d")
    dkd("train", "d/recipe.yaml", "train.steps=5", "--ranks=1").ok()
    assert not Path("a").exists()
    assert steps_by_name("mlflow.db") == [("b", 3), ("c", 4), ("d", 5)]


def test_an_output_that_was_edited_by_hand_counts(cached):
    cached("train", "train.steps=1").ok()
    file = cached.output / "recipe.yaml"
    file.write_text(file.read_text().replace(f"output: {cached.output}", "output: elsewhere"))
    assert load_task(str(file)).recipe.output == Path("elsewhere").resolve()


@pytest.mark.parametrize("moved", ["old", "old/run"], ids=["project", "run"])
def test_a_moved_run_never_makes_its_old_folder_again(finished, moved):
    project = Project(Path("old").resolve())
    sample.write(project.data)
    shutil.copytree(finished.cache, project.cache)
    project("train", "train.steps=2", f"tracking.uri=sqlite:///{moved}/mlflow.db").ok()
    run = Path(moved).rename("new") / Path("old/run").relative_to(moved)
    _artifact_repos_cache.clear()  # MLflow remembers a run's folder of artifacts for as long as its process lives.
    dkd("analyze", run).ok()
    dkd("train", run / "recipe.yaml", "train.steps=3", "--ranks=1").ok()
    assert not Path(moved).exists()
    assert steps_by_name("new/mlflow.db") == [(run.name, 3)]
    assert list(Path("new/mlartifacts").rglob("report.html"))


def test_a_report_makes_no_store_that_is_gone(cached):
    cached("train", "train.steps=1", "tracking.uri=sqlite:///store/mlflow.db").ok()
    shutil.rmtree("store")
    assert "not in MLflow" in dkd("analyze", cached.output).ok().err
    assert not Path("store").exists()


def test_a_copy_of_a_sweep_is_a_sweep_of_its_own():
    unpack("sweep")
    copy = Path(shutil.copytree("sweep", "copy")).resolve()
    assert Sweep.load("copy/sweep.yaml", []).plan.output == copy
    assert load_task("copy/best.yaml").recipe.output == copy / "best"
    assert SweepRecord.of(copy).id != SweepRecord.of(Path("sweep")).id
