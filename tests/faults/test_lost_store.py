"""A real MLflow server on loopback, which freezes, dies and comes back."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from urllib.request import urlopen

import pytest
from mlflow import MlflowClient

from tests.conftest import column
from tests.faults.jobs import ENDLESS, Job, free_port, run, steps_logged, wait_until
from tests.tracking.test_tracking import history, take_steps_again


class MlflowServer:
    """Runs an MLflow server on loopback, in a process group of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1", f"--port={self.port}"]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **quiet)
        wait_until(self.answers, lambda: self.process.poll() is None, pause=0.5)

    def answers(self):
        with suppress(OSError), urlopen(f"{self.uri}/health", timeout=5):
            return True
        return False

    def signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)

    def runs(self):
        """Returns the status of each run, and the steps that the server has of it."""
        client = MlflowClient(self.uri)
        experiment_id = client.get_experiment_by_name("dkd").experiment_id
        summaries = []
        for mlflow_run in client.search_runs([experiment_id]):
            lr_history = client.get_metric_history(mlflow_run.info.run_id, "lr")
            summaries.append((mlflow_run.info.status, sorted(metric.step for metric in lr_history)))
        return summaries


@pytest.fixture
def server(tmp_path):
    server = MlflowServer(tmp_path)
    server.start()
    yield server
    server.signal(signal.SIGKILL)
    server.process.wait()


def test_training_outlives_its_server_which_catches_up(cached, server):
    arguments = cached.arguments(*ENDLESS, f"tracking.uri={server.uri}")
    with Job("train", arguments, MLFLOW_HTTP_REQUEST_TIMEOUT="1000") as job:
        job.until(lambda: steps_logged(cached.output) >= 3)
        server.signal(signal.SIGSTOP)  # No request returns now, so a step that waited for one would never end.
        missed = steps_logged(cached.output) + 30
        job.until(lambda: steps_logged(cached.output) >= missed)
        server.signal(signal.SIGCONT)
        job.until(lambda: missed in server.runs()[0][1], pause=0.5)
        server.signal(signal.SIGKILL)
        job.until(lambda: "Could not log" in job.err.read_text())
        job.signal(signal.SIGTERM)
        assert job.finish().code == 143

    arguments.append(f"train.steps={steps_logged(cached.output) + 3}")
    assert "lacks the end of this run" in run("train", arguments).ok().err
    server.start()
    assert "nothing to do" in run("train", arguments).ok().err
    assert server.runs() == [("FINISHED", column(cached.output, "step"))]

    shutil.rmtree(cached.output)
    take_steps_again(cached, [f"tracking.uri={server.uri}", "tracking.experiment=again"])
    client = MlflowClient(server.uri)
    (replaced,) = client.search_runs([client.get_experiment_by_name("again").experiment_id])
    assert history(client, replaced, "loss") == list(enumerate(column(cached.output, "loss"), 1))


def test_a_kill_while_the_database_is_created_leaves_no_broken_one(cached):
    arguments = cached.arguments("train.steps=2", f"tracking.uri=sqlite:///{cached.root / 'store/mlflow.db'}")
    with Job("train", arguments) as job:
        job.until(lambda: any(path.stat().st_size > 100_000 for path in cached.root.glob("store/*.partial")))
    assert not (cached.root / "store/mlflow.db").exists()
    run("train", arguments).ok()
