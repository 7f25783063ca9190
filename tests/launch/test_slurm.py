"""Submits to a real two-node Slurm, which `infra/slurm/local-cluster` starts in its own network namespace."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from dkd.sdk.registry import load_task
from dkd.sweeps.record import SweepRecord
from tests.conftest import column, contents, dkd
from tests.faults.jobs import ENDLESS, assert_all_gone, free_port, new_project, run, steps_logged, wait_until
from tests.launching import ON_CPU, ROOT, lengthy, needs_root
from tests.sweeps.files import sweep_arguments

pytestmark = [
    needs_root,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="`infra/slurm/local-cluster --install` gets Slurm"),
]
AWKWARD = """it's a "$HOME" `id` 100%j;"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A folder of Slurm's own commands, each run inside the cluster's namespace."""
    command = [ROOT / "infra/slurm/local-cluster", "bash", "-c", 'echo $$ "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        pid, configuration = shell.stdout.readline().split()
        folder = tmp_path_factory.mktemp("bin")
        enter = f"nsenter --target={pid} --net"
        for name in ("sbatch", "squeue", "scancel", "scontrol"):
            inside = f"env SLURM_CONF={configuration} PATH={shlex.quote(os.environ['PATH'])} {name}"
            (folder / name).write_text(f'#!/bin/sh\nexec {enter} {inside} "$@"\n')
            (folder / name).chmod(0o755)
        yield folder


@pytest.fixture(autouse=True)
def _on_the_cluster(cluster, tmp_path, monkeypatch):
    """Points dkd at the test cluster, and empties its queue after each test."""
    (tmp_path / "site.yaml").write_text("interface: lo\ntime: 30\n")
    for name, value in (ON_CPU | {"PATH": f"{cluster}:{os.environ['PATH']}", "DKD_SITE": "site.yaml"}).items():
        monkeypatch.setenv(name, value)
    yield
    slurm("scancel", "--me")
    wait_until(lambda: not slurm("squeue", "--noheader"), pause=0.5)


class JobState(NamedTuple):
    name: str
    restarts: int


def slurm(*command, **options):
    """Runs one of Slurm's commands, and returns what it prints."""
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def state(job_id):
    output = slurm("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=State,RestartCnt")
    name, restarts = output.split()
    return JobState(name, int(restarts))


def end_of(job_id):
    """Waits until a job has ended for good, and returns its state."""
    unfinished_states = ("PENDING", "RUNNING", "COMPLETING", "REQUEUED", "PREEMPTED")
    wait_until(lambda: state(job_id).name not in unfinished_states, pause=1)
    return state(job_id)


def submit(project, *arguments):
    """Submits a project on two nodes, and returns its jobs by stage."""
    jobs = dkd("submit", *project.arguments(*arguments), "--nodes=2", "--json").json["jobs"]
    return {job["stage"]: job for job in jobs}


def test_a_run_is_warned_and_pre_empted_and_ends_as_an_unbroken_one(tmp_path):
    project = new_project("translation", tmp_path / AWKWARD)
    overrides = ["student.dropout=0.1", "train.steps=200", "train.validate_every=200", "train.checkpoint_every=200"]
    overrides += [f"tracking.experiment={AWKWARD}", "train.batch_tokens=100"]
    jobs = submit(project, *overrides)
    assert list(jobs) == ["cache", "train"]
    dkd("submit", *project.arguments(*overrides)).refused("already has jobs", "scancel")
    train = jobs["train"]["id"]
    log = Path(jobs["train"]["log"])

    def after_steps(steps):
        wait_until(lambda: steps_logged(project.output) >= steps, lambda: state(train).name != "FAILED", pause=0.2)

    assert end_of(jobs["cache"]["id"]) == ("COMPLETED", 0)
    after_steps(3)
    slurm("scancel", "--batch", "--signal=USR1", train)
    wait_until(lambda: state(train).restarts == 1, pause=0.5)
    after_steps(steps_logged(project.output) + 3)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert end_of(train) == ("COMPLETED", 2), log.read_text()
    saved, resumed = (re.findall(f"{words} (\\d+)", log.read_text()) for words in ("stopped: Step", "after step"))
    assert list(dict.fromkeys(saved)) == resumed and len(resumed) == 2, log.read_text()

    run("train", project.arguments(*overrides, f"output={tmp_path / 'whole'}"), ranks=2).ok()
    assert column(project.output, "step") == list(range(1, 201))
    assert column(project.output, "loss") == column(tmp_path / "whole", "loss")
    assert contents(project.output / "model") == contents(tmp_path / "whole/model")
    assert json.loads((project.output / "results.json").read_text())["world_size"] == 2
    assert load_task(str(project.output / "recipe.yaml")).recipe.tracking.experiment == AWKWARD


@lengthy
def test_a_sweep_has_trials_on_both_nodes_and_leaves_no_ray_behind(cached, tmp_path, monkeypatch):
    scratch = tmp_path / "a temporary folder that is too long for a socket"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    arguments = [*sweep_arguments(cached, "space.loss.nst=[2,4]", "train.steps=4"), f"output={tmp_path / AWKWARD}"]
    (job,) = dkd("submit", *arguments, "--nodes=2", "--json").json["jobs"]
    raylets = {}  # Each with its environment. psutil overwrites `info`, and an exiting process has none.

    def is_over():
        for process in psutil.process_iter(["name", "environ"]):
            environment = process.info["environ"] or {}
            if process.info["name"] == "raylet" and environment.get("SLURM_JOB_ID") == job["id"]:
                raylets[process] = environment
        return state(job["id"]).name not in ("PENDING", "RUNNING")

    wait_until(is_over, pause=1)
    assert end_of(job["id"]) == ("COMPLETED", 0), Path(job["log"]).read_text()
    trials = [trial for _, trial in SweepRecord.of(tmp_path / AWKWARD).trials()]
    assert sorted((trial.node, trial.status) for trial in trials) == [("node1", "finished"), ("node2", "finished")]
    assert [environment["RAY_AUTH_MODE"] for environment in raylets.values()] == ["token"] * 2
    (token,) = {environment["RAY_AUTH_TOKEN"] for environment in raylets.values()}
    assert not any(token.encode() in content for content in contents(tmp_path / AWKWARD).values())
    assert_all_gone(raylets)


@lengthy
def test_a_sweep_that_slurm_ends_saves_the_trials_on_both_nodes(cached):
    (job,) = dkd("submit", *sweep_arguments(cached, "space.loss.nst=[2,4]", *ENDLESS), "--nodes=2", "--json").json[
        "jobs"
    ]
    trials = [cached.output / "trials" / name for name in ("001", "002")]
    wait_until(lambda: min(map(steps_logged, trials)) > 3, lambda: state(job["id"]).name != "FAILED", pause=1)
    processes = [
        process for process in psutil.process_iter(["environ"]) if str(cached.output) in str(process.info["environ"])
    ]
    assert [process.name() for process in processes].count("raylet") == 2
    slurm("scancel", job["id"])
    assert end_of(job["id"]) == ("CANCELLED", 0)
    assert "The sweep is unfinished" in Path(job["log"]).read_text()
    assert all((trial / f"checkpoints/step-{steps_logged(trial):08d}").exists() for trial in trials)
    assert_all_gone(processes)


def replace_python(tmp_path, lines, site=""):
    """Writes a site file whose Python is a few `lines` of shell, since the script's own logic needs no trainer."""
    python = tmp_path / "my python"
    python.write_text(f"#!/bin/bash\n{lines}\n")
    python.chmod(0o755)
    (tmp_path / "site.yaml").write_text(f"python: {python}\n{site}")


def test_a_job_that_fails_is_not_requeued_and_the_next_is_cancelled(fresh, tmp_path):
    replace_python(tmp_path, "exit 2")
    assert [end_of(job["id"]) for job in submit(fresh).values()] == [("FAILED", 0), ("CANCELLED", 0)]


@lengthy
def test_the_next_job_outlives_a_requeue_and_requeuing_has_a_limit(fresh, tmp_path):
    lines = '[[ $SLURM_JOB_NAME$SLURM_RESTART_COUNT = dkd-cache1 ]] && exit; touch "$DKD_STOP_FILE"; exit 138'
    replace_python(tmp_path, lines, "max_requeues: 1")
    cache, job = submit(fresh).values()
    assert end_of(cache["id"]) == ("COMPLETED", 1)
    assert end_of(job["id"]) == ("FAILED", 1)
    assert "requeued 1 times" in Path(job["log"]).read_text()


def test_a_cancelled_job_is_not_requeued(cached, tmp_path):
    replace_python(tmp_path, "touch started; exec sleep 600")
    job = submit(cached)["train"]["id"]
    wait_until((tmp_path / "started").exists)
    slurm("scancel", job)
    assert end_of(job) == ("CANCELLED", 0)


def test_set_up_lines_the_container_and_a_password_reach_the_ranks(cached, tmp_path):
    site = f"setup: [export A=1]\ncontainer: env B=2\nsbatch: {json.dumps({'comment': AWKWARD + chr(92) + ' #'})}"
    replace_python(tmp_path, 'echo "$A$B $RANK/$WORLD_SIZE $DKD_PRIVATE_OVERRIDES" >"said-$RANK"', site)
    uri = f"http://me:pa$$'word@127.0.0.1:{free_port()}"
    job = submit(cached, f"tracking.uri={uri}", "tracking.required=false")["train"]["id"]
    assert end_of(job) == ("COMPLETED", 0)
    assert [Path(f"said-{rank}").read_text() for rank in (0, 1)] == [f"12 {r}/2 tracking.uri={uri}\n" for r in (0, 1)]
    assert slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%k") == AWKWARD + "\\ #"


def test_what_slurm_refuses_is_explained(cached, tmp_path):
    (tmp_path / "site.yaml").write_text("partition: absent")
    dkd("submit", *cached.arguments()).refused("invalid partition", "site file")


@lengthy
def test_the_check_passes_and_names_a_node_that_cannot_see_the_data(fresh, tmp_path):
    report = dkd("submit", *fresh.arguments(), "--nodes=2", "--check").ok().out
    assert re.search(r"ok      2 ranks on CPU all-reduce \(node1, node2\): [\d.]+ GB/s over gloo's TCP on lo", report)
    assert "ok      a lock in the cache (node1, node2): flock" in report
    assert not list(fresh.cache.iterdir())

    hide = f'[ "$RANK" = 0 ] || mount -t tmpfs tmpfs {shlex.quote(str(fresh.data))}; exec "$@"'
    replace_python(
        tmp_path, f'exec unshare --mount bash -c {shlex.quote(hide)} - {sys.executable} "$@"', "interface: lo"
    )
    outcome = dkd("submit", *fresh.arguments(f"tracking.uri=http://127.0.0.1:{free_port()}"), "--nodes=2", "--check")
    outcome.refused("FAILED  the data and the models, on node2", "FAILED  the tracking store", "ok      the run folder")


@lengthy
def test_the_plain_scripts_under_accelerate(fresh, finished, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    log = fresh.root / "plain.log"
    arguments = fresh.arguments("train.steps=5")
    for name in ("cache", "distill"):
        job = slurm("sbatch", "--parsable", f"--output={log}", f"infra/slurm/{name}.sbatch", *arguments, cwd=ROOT)
        assert end_of(job) == ("COMPLETED", 0), log.read_text()
    assert json.loads((fresh.output / "results.json").read_text())["world_size"] == 2
    assert column(fresh.output, "loss") == pytest.approx(column(finished.output, "loss")[:5], abs=1e-4)
    assert not (ROOT / ".deepspeed_env").exists()
