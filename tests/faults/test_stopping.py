"""A job that is asked to stop saves what it has, and goes on to the same result."""

import json
import os
import signal
import time

import psutil
import pytest

from dkd.io import writes
from dkd.io.storage import atomic_write
from dkd.reporting.progress import Progress
from tests.conftest import column, contents
from tests.faults.jobs import ENDLESS, TASKS, Job, assert_all_gone, new_project, run, steps_logged, wait_until
from tests.launching import DKD, finish, lengthy, start


def saved_step(output):
    """Returns the step of the run's only checkpoint."""
    (path,) = output.glob("checkpoints/*step-*")
    return json.loads((path / "state.json").read_text())["standing"]["step"]


@pytest.mark.parametrize("task", TASKS)
def test_term_to_one_rank_stops_all_at_the_next_step(tmp_path, task):
    project = new_project(task, tmp_path)
    arguments = project.arguments(*ENDLESS, "student.dropout=0.1")
    with Job("run", arguments, ranks=2) as job:
        job.until(lambda: steps_logged(project.output) >= 3)
        job.signal(signal.SIGTERM, ranks=[1])
        outcome = job.finish()
    step = saved_step(project.output)
    assert (outcome.code, column(project.output, "step")[-1]) == (143, step)
    assert f"stopped: Step {step} is saved" in outcome.err
    assert "Traceback" not in outcome.err

    for output in (project.output, tmp_path / "whole"):
        run("train", [*arguments, f"train.steps={step + 3}", f"output={output}"], ranks=2).ok()
    assert column(project.output, "loss") == column(tmp_path / "whole", "loss")
    assert contents(project.output / "model") == contents(tmp_path / "whole/model")


def test_a_warning_before_step_1(cached, finished, monkeypatch):
    monkeypatch.setenv("DKD_STOP_FILE", str(cached.data / "train.en"))
    assert (cached("train").code, saved_step(cached.output)) == (128 + signal.SIGUSR1, 1)
    monkeypatch.delenv("DKD_STOP_FILE")
    cached("train").ok()
    assert column(cached.output, "loss") == column(finished.output, "loss")


def test_the_cache_job_stops_between_shards(fresh):
    arguments = fresh.arguments("cache.shard_size=4")
    with Job("cache", arguments, ranks=2) as job:
        job.until((fresh.teacher_column / "train-000002.tar").exists)
        job.signal(signal.SIGUSR1)
        outcome = job.finish()
    assert (outcome.code, "finished shards" in outcome.err) == (128 + signal.SIGUSR1, True)
    shard_count = len(list(fresh.teacher_column.glob("*.tar")))
    assert shard_count == len(list(fresh.teacher_column.glob("build/*.tar.json"))) < 150
    assert f"Writing {150 - shard_count} of 150 shards" in run("cache", arguments).ok().err


@lengthy
def test_ctrl_c_reaches_the_ranks_through_the_launcher(cached):
    launcher = start([*DKD, "train", *cached.arguments(*ENDLESS), "--ranks=2"], start_new_session=True)
    wait_until(lambda: steps_logged(cached.output) >= 3, lambda: launcher.poll() is None)
    processes = psutil.Process(launcher.pid).children(recursive=True)
    os.killpg(launcher.pid, signal.SIGINT)
    outcome = finish(launcher)
    assert (outcome.code, outcome.err.count("stopped: Step")) == (130, 1)
    assert "Traceback" not in outcome.err
    assert saved_step(cached.output) == column(cached.output, "step")[-1]
    assert_all_gone(processes)


def test_a_closed_stderr_stops_nothing_and_a_hangup_saves_a_checkpoint(cached):
    job = start([*DKD, "train", *cached.arguments(*ENDLESS, "train.validate_every=5", "train.keep_checkpoints=1")])
    job.stderr.close()
    try:
        wait_until(lambda: steps_logged(cached.output) >= 12, lambda: job.poll() is None)
        job.send_signal(signal.SIGHUP)
        assert job.wait(300) == 128 + signal.SIGHUP
    finally:
        job.kill()
    assert (cached.output / f"checkpoints/step-{column(cached.output, 'step')[-1]:08d}").is_dir()


def test_a_write_that_is_slow_but_steady_is_progress_and_one_that_hangs_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(writes, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(writes, "_unflushed_kilobytes", lambda: 0)
    moves = []
    monkeypatch.setattr(Progress, "moved", lambda: moves.append(1))
    with atomic_write(tmp_path / "checkpoint") as scratch:
        scratch.mkdir()
        with (scratch / "weights").open("wb", buffering=0) as file:
            for _ in range(5):
                before = len(moves)
                file.write(b"1")
                wait_until(lambda: len(moves) > before, lambda: True)  # noqa: B023
            time.sleep(0.5)
            assert len(moves) < 10
