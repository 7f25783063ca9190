"""An MLflow store gets each step of a run once, however the run is resumed and whenever the store is named."""

import socket
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from mlflow import MlflowClient

from dkd.cache.joined import check_cache
from dkd.config.files import to_yaml
from dkd.config.recipe import Tracking
from dkd.tracking.store import Store
from tests.conftest import column, contents, metrics
from tests.launching import DKD, finish, lengthy, start


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store') / 'mlflow.db'}"


@dataclass
class Experiment:
    """An MLflow experiment that only one test logs to."""

    uri: str
    name: str

    @property
    def overrides(self):
        return [f"tracking.uri={self.uri}", f"tracking.experiment={self.name}"]

    @property
    def client(self):
        return MlflowClient(self.uri)

    def runs(self):
        experiment_id = self.client.get_experiment_by_name(self.name).experiment_id
        return self.client.search_runs([experiment_id])


@pytest.fixture
def experiment(uri, request):
    return Experiment(uri, request.node.name)


def history(client, run, key):
    """Returns each step and value that the store has of one metric, in order."""
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def take_steps_again(project, overrides):
    """Loses a job after step 12, and resumes it from step 5 with another schedule that ends at step 9."""
    overrides = [*overrides, "train.schedule=linear", "train.warmup_steps=0", "train.checkpoint_every=5"]
    project("train", *overrides, "train.steps=12").ok()
    for name in ("checkpoints/step-00000010", "checkpoints/step-00000012", "model", "results.json"):
        (project.output / name).rename(project.root / Path(name).name)
    project("train", *overrides, "train.steps=9").ok()


def test_a_run_logs_its_recipe_versions_metrics_and_samples(cached, experiment):
    assert "dkd ui" in cached("train", *experiment.overrides, "loss.nst=1.5").ok().out
    client = experiment.client
    (run,) = experiment.runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["loss.nst"], run.data.params["student.width"]) == ("1.5", "32")
    assert run.data.tags["cache.fingerprint"] == check_cache(cached.task()).fingerprint
    assert {"version.torch", "version.deepspeed", "version.dkd"} <= run.data.tags.keys()
    for key in ("loss", "ce", "nst", "lr", "grad_norm", "tokens_per_second", "peak_memory_mb", "val_bleu"):
        assert history(client, run, key) == [(row["step"], row[key]) for row in metrics(cached.output) if key in row]
    assert run.data.metrics["final.test.bleu"] > 0
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"recipe.yaml", "results.json", "samples"}
    samples = Path(client.download_artifacts(run.info.run_id, "samples/step-00000060.txt")).read_text()
    assert f"source: {cached.lines('val.en')[0]}\nstudent: " in samples


def test_a_key_with_signs_that_mlflow_refuses_is_still_logged(uri):
    store = Store(Tracking(uri=uri))
    for weight in (1, 2):
        run = store.begin("id", "sweep", {"arms.CLIP + decay (w/ both).loss.nst": weight}, {})
    logged = store.client.get_run(run).data
    key = "arms.CLIP _ decay _w_ both_.loss.nst"
    assert (logged.params, logged.tags[f"resumed.{key}"]) == ({key: "1"}, "2")


def test_a_resume_continues_the_same_run_with_each_step_once(cached, experiment):
    cached("train", *experiment.overrides, "train.steps=12", "train.checkpoint_every=5").ok()
    (cached.output / "checkpoints/step-00000012").rename(cached.root / "lost")
    (cached.output / "results.json").unlink()
    cached("train", *experiment.overrides, "train.steps=20").ok()
    client = experiment.client
    (run,) = experiment.runs()
    assert history(client, run, "loss") == list(enumerate(column(cached.output, "loss"), 1))
    assert len(history(client, run, "tokens_per_second")) == 20
    assert (run.data.params["train.steps"], run.data.tags["resumed.train.steps"]) == ("12", "20")


def test_steps_that_are_taken_again_have_their_new_values(cached, experiment):
    take_steps_again(cached, experiment.overrides)
    client = experiment.client
    (run,) = experiment.runs()
    for key in ("loss", "lr", "tokens_per_second"):
        assert history(client, run, key) == [(row["step"], row[key]) for row in metrics(cached.output)]
    assert run.data.params["train.steps"] == "12"  # It is the same run.
    assert run.data.metrics["loss"] == metrics(cached.output)[-1]["loss"]


def test_a_store_that_comes_later_catches_up(trained, experiment):
    trained("train", *experiment.overrides, "train.steps=61").ok()
    client = experiment.client
    (run,) = experiment.runs()
    assert [step for step, _ in history(client, run, "loss")] == list(range(1, 62))


def test_a_finished_run_is_sent_once_to_a_store_that_lacks_it(trained, experiment):
    before = contents(trained.output)
    trained("train", *experiment.overrides).ok()
    client = experiment.client
    (run,) = experiment.runs()
    assert (run.info.status, len(history(client, run, "loss"))) == ("FINISHED", 60)
    assert run.data.metrics["final.test.bleu"] > 0
    trained("train", *experiment.overrides).ok()
    assert [again.info.end_time for again in experiment.runs()] == [run.info.end_time]
    assert contents(trained.output) == before


def test_a_mistyped_store_harms_no_run_and_is_found_before_caching(trained):
    before = contents(trained.output)
    trained("train", "train.steps=70", "tracking.uri=sqllite:///a.db").refused("sqllite")
    assert contents(trained.output) == before
    trained("run", "tracking.uri=sqllite:///a.db", "cache.dir=new").refused("sqllite")
    assert not Path("new").exists()


def test_a_diverged_run_is_marked_failed(cached, experiment):
    assert cached("train", *experiment.overrides, "train.lr=1e30").code == 1
    assert experiment.runs()[0].info.status == "FAILED"


@lengthy
def test_runs_at_once_from_other_folders_share_one_new_store(cached, tmp_path):
    jobs = []
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        arguments = cached.arguments("output=run", "train.steps=3", "tracking.uri=sqlite:///../both.db")
        jobs.append(start([*DKD, "train", *arguments], cwd=tmp_path / name))
    for job in jobs:
        finish(job).ok()
    with closing(sqlite3.connect(tmp_path / "both.db")) as database:
        rows = database.execute("select status, artifact_uri from runs").fetchall()
    assert [status for status, _ in rows] == ["FINISHED"] * 2
    assert all(artifact_uri.startswith((tmp_path / "mlartifacts").as_uri()) for _, artifact_uri in rows)


def test_an_unreachable_store_is_refused_and_its_password_is_kept_out_of_sight(cached, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        outcome = cached("train", f"tracking.uri=http://me:s3cret@{address}").refused(address, "tracking.uri=none")
    assert "s3cret" not in outcome.err + to_yaml(cached.task(f"tracking.uri=http://me:s3cret@{address}").recipe)
