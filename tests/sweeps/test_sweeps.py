"""Real sweeps on Ray, a real MLflow UI and a real browser, in a namespace that counts each try to leave it."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

from dkd.sdk.registry import load_task
from dkd.sweeps.record import SweepRecord
from tests.browser import browser, needs_chromium
from tests.conftest import Project, column, contents, dkd, metrics
from tests.faults.jobs import assert_all_gone, free_port, new_project, steps_logged, wait_until
from tests.launching import DKD, ROOT, finish, lengthy, needs_root, start
from tests.namespace import namespace
from tests.sweeps.files import sweep_arguments

pytestmark = needs_root
ARMS = ["arms.poor.train.lr=1e-7", "arms.poor.train.steps=100000", "arms.long.train.steps=150"]
ASHA = ["train.validate_every=55", "asha.after=1", "resources.concurrent=1"]
WITHOUT_THE_PASSWORD = """
import sys, requests
for login in (None, ("dkd", "a guess")):
    for method, path in [("GET", "experiments/get?experiment_id=1"), ("POST", "experiments/delete")]:
        address = f"http://{sys.argv[1]}/api/2.0/mlflow/{path}"
        print(requests.request(method, address, json={"experiment_id": "1"}, auth=login).status_code)
    print(requests.get(f"http://{sys.argv[1]}/api/2.0/mlflow-artifacts/artifacts/1", auth=login).status_code)
"""
NAMES = ["001 the recipe", "002 poor", "003 long"]


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """A network namespace that the tests of this module share, and that nothing can leave."""
    with namespace(tmp_path_factory.mktemp("closed")) as closed:
        yield closed


def runs_in(client):
    """Returns all the runs of dkd's experiment in an MLflow store."""
    experiment = client.get_experiment_by_name("dkd")
    return client.search_runs([experiment.experiment_id], order_by=["attributes.run_name"])


def by_name(runs):
    return {run.info.run_name: run for run in runs}


def trials_in(folder):
    return [trial for _, trial in SweepRecord.of(folder).trials()]


@pytest.fixture(scope="module")
def killed(closed, finished):
    """A sweep that was killed in its third trial, and then resumed."""
    project = Project(shutil.copytree(finished.root, closed.folder / "it's $mine", ignore=lambda *_: ["run"]))
    uri = f"sqlite:///{closed.folder / 'mlflow.db'}"
    trials = project.output / "trials"
    arguments = sweep_arguments(project, *ARMS, *ASHA, f"tracking.uri={uri}")

    first_run = closed.start(sys.executable, ROOT / "launch/sweep.py", *arguments)
    try:
        wait_until(lambda: steps_logged(trials / "003") > 45, lambda: first_run.poll() is None)
        processes = psutil.Process(first_run.pid).children(recursive=True)
        commands = [" ".join(process.cmdline()) for process in processes]
    finally:
        first_run.kill()
    assert_all_gone(processes)

    before = SimpleNamespace(
        code=finish(first_run).code,
        commands=commands,
        steps=steps_logged(trials / "003"),
        trials={name: contents(trials / name) for name in ("001", "002")},
        runs=by_name(runs_in(MlflowClient(uri))),
    )
    outcome = closed.run(*DKD, "sweep", *arguments).ok()
    return SimpleNamespace(folder=project.output, uri=uri, arguments=arguments, before=before, outcome=outcome)


def test_a_killed_sweep_leaves_no_process_and_reruns_no_trial(killed, finished):
    assert killed.before.code == -signal.SIGKILL and killed.before.steps < 150
    assert all(any(name in command for command in killed.before.commands) for name in ("raylet", "dkd train"))
    assert [trial.status for trial in trials_in(killed.folder)] == ["finished", "stopped", "finished"]
    assert {name: contents(killed.folder / "trials" / name) for name in ("001", "002")} == killed.before.trials
    resumed = killed.folder / "trials/003"
    assert "Resuming after step" in (resumed / "train.log").read_text()
    assert column(resumed, "step") == list(range(1, 151))
    assert column(resumed, "loss")[:60] == column(finished.output, "loss")
    survivors = (process.info for process in psutil.process_iter(["environ", "cmdline"]))
    assert [info["cmdline"] for info in survivors if str(killed.folder) in str(info["environ"])] == []


def test_mlflow_has_each_run_once_and_closed_with_its_true_status(killed):
    client = MlflowClient(killed.uri)
    runs = by_name(runs_in(client))
    assert killed.before.runs["run"].info.status == "RUNNING"
    assert len(runs_in(client)) == 4
    assert {name: run.info.status for name, run in runs.items()} == {
        "run": "FINISHED",
        **dict(zip(NAMES, ["FINISHED", "KILLED", "FINISHED"], strict=True)),
    }
    parent = runs["run"].info.run_id
    _, poor, long = (runs[name] for name in NAMES)
    assert {runs[name].data.tags["mlflow.parentRunId"] for name in NAMES} == {parent}
    assert (poor.data.tags["outcome"], poor.data.params["train.lr"]) == ("stopped", "1e-07")
    assert sorted(point.step for point in client.get_metric_history(long.info.run_id, "loss")) == list(range(1, 151))
    assert {"best.yaml", "results.json", "analysis"} <= {file.path for file in client.list_artifacts(parent)}


def test_the_best_is_chosen_on_validation_and_trains_as_it_is(killed):
    rows = {name: metrics(killed.folder / "trials" / name) for name in ("001", "003")}
    scores = {name: max(row.get("val_bleu", 0) for row in rows[name]) for name in rows}
    assert scores["003"] > scores["001"]
    ranking = json.loads((killed.folder / "results.json").read_text())["ranking"]
    assert [row["score"] for row in ranking[:2]] == [scores["003"], scores["001"]]
    assert "stopped after validation 1" in killed.outcome.out
    assert load_task(str(killed.folder / "best.yaml")).recipe.train.steps == 150
    dkd("train", killed.folder / "best.yaml", "train.steps=5", "output=best", "tracking.uri=none", "--ranks=1").ok()
    assert column(Path("best"), "loss") == column(killed.folder / "trials/003", "loss")[:5]


def test_a_finished_sweep_has_nothing_to_do_and_is_not_mixed_with_another(killed):
    before = contents(killed.folder)
    assert dkd("sweep", *killed.arguments).ok().out == killed.outcome.out
    dkd("sweep", *killed.arguments, "loss.nst=3").refused("another sweep", "loss.nst was 2.0 and is now 3.0")
    assert contents(killed.folder) == before
    assert [system["name"] for system in dkd("compare", killed.folder, "--json").json["systems"]] == [
        "the recipe",
        "long",
    ]


@needs_chromium
def test_the_ui_shows_the_children_their_curves_and_the_report(closed, killed):
    server = start(closed.command(*DKD, "ui", killed.folder), stderr=None)
    try:
        url = server.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:")
        processes = psutil.Process(server.pid).children(recursive=True)
        user, password = re.fullmatch(r"Log in as (\w+), with the password (\S+)\n", server.stdout.readline()).groups()
        assert not any(password in part for process in processes for part in process.cmdline())
        refusals = closed.run(sys.executable, "-c", WITHOUT_THE_PASSWORD, urlsplit(url).netloc).ok().out
        assert refusals.split() == ["401"] * 6
        with browser(closed, {"username": user, "password": password}) as (page, asked):
            page.goto(url)
            expect(page.locator(".ag-cell[col-id='metrics.`student.BLEU`']").first).to_contain_text(re.compile(r"\d"))
            page.get_by_role("link", name="run", exact=True).click()
            page.get_by_role("link", name=NAMES[1]).wait_for()
            page.get_by_role("tab", name="Artifacts").click()
            page.get_by_text("analysis", exact=True).click()
            page.get_by_text("report.html", exact=True).click()
            report = page.frame_locator("iframe")
            expect(report.locator("#ranking")).to_contain_text("stopped after validation 1")
            assert report.locator("#progress img").evaluate("image => image.decode().then(() => image.naturalWidth)")

            page.get_by_role("tab", name="Overview").click()
            page.get_by_role("link", name=NAMES[2]).click()
            expect(page.get_by_role("heading", name=NAMES[2])).to_be_visible()
            page.get_by_role("tab", name="Model metrics").click()
            page.get_by_role("searchbox").fill("val_bleu")
            page.wait_for_function(
                "[...document.querySelectorAll('.js-plotly-plot')].some(plot => `${plot.data[0]?.x}` == '55,110,150')"
            )
        assert {urlsplit(address).hostname for address in asked if address.startswith("http")} == {"127.0.0.1"}
    finally:
        server.terminate()
        finish(server)
    assert_all_gone(processes)


def test_no_run_sweep_or_ui_tries_an_outside_host(closed, killed, fresh):
    closed.run(*DKD, "run", *fresh.arguments("train.steps=2", "tracking.uri=sqlite:///mlflow.db")).ok()
    assert closed.tries() == {}


def test_the_namespace_notices_a_try(tmp_path):
    address = "192.0.2.1"
    connect = "import socket, sys; socket.create_connection((sys.argv[1], 9))"
    with namespace(tmp_path) as closed:
        closed.run("ip", "address", "add", address, "dev", "lo").ok()
        assert "refused" in closed.run(sys.executable, "-c", connect, address).err
        assert closed.tries() == {}
        closed.run("ip", "address", "delete", f"{address}/32", "dev", "lo").ok()
        closed.run(sys.executable, "-c", connect, address)
        assert closed.tries().keys() == {"IPv4"}
        closed.run(sys.executable, "-c", connect, "name.invalid")
        assert closed.tries().keys() == {"IPv4", "names"}


@lengthy
def test_a_vqa_sweep_arguments_two_rank_trials_resumes_past_one_that_diverges(closed):
    project = new_project("vqa", closed.folder / "vqa")
    project("cache").ok()
    space = ["train.lr=1e30", "space.train.lr=[0.002]", "train.steps=4", "resources.ranks=2", "resources.cpus=0.5"]
    results = closed.run(*DKD, "sweep", *sweep_arguments(project, *space), "--json").json
    best, diverged = (row["trials"][0] for row in results["ranking"])
    assert (best["name"], best["status"], diverged["status"]) == ("002", "finished", "failed")
    assert "the loss is nan" in diverged["reason"]
    assert json.loads(Path(best["run"], "results.json").read_text())["world_size"] == 2
    assert "the loss is nan" in (project.output / "analysis/report.html").read_text()
    assert closed.tries() == {}


@lengthy
def test_a_language_models_sweep_ranks_the_lowest_kl_first(closed):
    project = new_project("lm", closed.folder / "lm")
    space = ["train.lr=1e-7", "space.train.lr=[0.005]", "train.steps=10"]
    results = closed.run(*DKD, "sweep", *sweep_arguments(project, *space), "--json").json
    assert (results["metric"], results["ranking"][0]["trials"][0]["name"]) == ("kl", "002")


@lengthy
def test_on_an_existing_cluster_trials_get_the_gpus_that_ray_gives(tmp_path, cached):
    """Ray is told of GPUs that are not there, so the trials refuse to train."""
    (tmp_path / "ray").mkdir()
    with namespace(tmp_path / "ray") as closed:
        (closed.folder / "home/ray_bootstrap_config.yaml").write_text("{}")
        address = f"127.0.0.1:{free_port()}"
        quiet = ["env", "RAY_USAGE_STATS_ENABLED=0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", "RAY_AUTH_MODE=disabled"]
        options = [f"--port={address.split(':')[1]}", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
        options += ["--num-cpus=4", "--num-gpus=2", '--resources={"TPU": 0}', "--block"]
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", *options]
        head = closed.start(*quiet, "CUDA_VISIBLE_DEVICES=6,7", "PYTHONUNBUFFERED=1", *ray)
        try:
            assert any("Ray runtime started" in line for line in head.stdout)

            def sweep(*overrides):
                arguments = sweep_arguments(cached, "space.loss.nst=[2,3,4]", "train.steps=2", *overrides)
                return closed.run("env", quiet[-1], *DKD, "sweep", *arguments, f"--address={address}")

            sweep("resources.ranks=3").refused("needs 3 cores and 3 GPUs on one node")
            assert "Ray gave this trial GPUs (1), and torch cannot use them" in sweep("resources.gpus=0.5").err
        finally:
            head.terminate()
            finish(head)
    assert sorted(trial.gpus for trial in trials_in(cached.output)) == ["6", "6", "7"]
    assert [metrics(trial) for trial in cached.output.glob("trials/*")] == [[]] * 3
