"""Jobs that want the same folder."""

import signal

from dkd.io import locks
from tests.conftest import column, dkd
from tests.faults.jobs import ENDLESS, Job, new_project, run, steps_logged
from tests.launching import DKD, launch, needs_root


def test_two_jobs_build_one_cache_once(fresh):
    arguments = fresh.arguments("cache.shard_size=4")
    with Job("cache", arguments) as first:
        first.until((fresh.teacher_column / "train-000000.tar").exists)
        first.signal(signal.SIGSTOP)
        with Job("cache", arguments) as second:
            second.until(lambda: "Waiting for another job" in second.err.read_text())
            first.signal(signal.SIGCONT)
            assert (
                first.finish().ok().err.count("Writing 150 of 150 shards") == 3
            )  # The pairs, and each side's outputs.
            assert "Writing" not in second.finish().ok().err
    dkd("inspect", fresh.cache, "--verify").ok()


def test_two_jobs_train_one_teacher_once(tmp_path):
    project = new_project("vqa", tmp_path)
    arguments = project.arguments("teacher.fine_tune=true", "teacher.train.steps=20", "train.steps=2")
    with Job("run", [*arguments, "output=a"]) as a, Job("run", [*arguments, "output=b"]) as b:
        stderr = a.finish().ok().err + b.finish().ok().err
    assert stderr.count("parameters for 20 steps") == 1
    assert column(tmp_path / "a", "loss") == column(tmp_path / "b", "loss")


def test_a_run_folder_is_refused_while_its_job_lives_and_free_once_that_is_dead(cached, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_WAIT_SECONDS", 0)
    with Job("train", cached.arguments(*ENDLESS)) as first:
        first.until(lambda: steps_logged(cached.output) >= 1)
        cached("train", *ENDLESS).refused("Another job is writing", cached.output)
        assert first.is_alive()
    assert (cached.output / locks.LOCK).exists()
    run("train", cached.arguments(*ENDLESS, "train.steps=2")).ok()


@needs_root
def test_a_finished_cache_with_its_teacher_may_be_read_only(tmp_path):
    project = new_project("vqa", tmp_path)
    tuned = ["teacher.fine_tune=true", "teacher.train.steps=2", "train.steps=2"]
    project("cache", *tuned).ok()
    read_only = 'mount --bind -o ro "$0" "$0" && ! touch "$0/new" && exec "$@"'
    launch(["unshare", "--mount", "sh", "-c", read_only, project.cache, *DKD, "run", *project.arguments(*tuned)]).ok()
