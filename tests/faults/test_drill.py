"""A run that is killed in any phase, and started again, ends with the same bytes as an unbroken one."""

import signal

import pytest

from tests.conftest import column, contents
from tests.faults.drill import drill, incremental_drill
from tests.faults.jobs import Job, run, steps_logged
from tests.launching import lengthy


def test_a_kill_in_each_phase_changes_no_byte(tmp_path):
    assert list(drill(tmp_path, kills=4, seed=1).values()) == [1] * 4


@pytest.mark.parametrize("task", ["blip", "lm"])
def test_so_does_one_in_each_phase_of_the_other_students(tmp_path, task):
    assert list(drill(tmp_path, kills=4, seed=1, tasks=[task]).values()) == [1] * 4


def test_a_kill_in_an_incremental_build_changes_no_byte_and_repeats_no_earlier_work(tmp_path):
    assert incremental_drill(tmp_path, kills=2, seed=1) == 2


@lengthy
def test_kills_in_a_translators_columns_and_in_its_students_training_change_no_byte(
    fresh, student_as_teacher_overrides
):
    overrides = [
        *student_as_teacher_overrides,
        "cache.shard_size=16",
        "student.dropout=0.1",
        "train.checkpoint_every=5",
    ]
    cache = fresh.root / "apart/cache"  # A cache beside the first would link to its columns.
    output = fresh.root / "whole run"
    run("run", fresh.arguments(*overrides, f"cache.dir={cache}", f"output={output}")).ok()
    for kind in ("translations", "distributions"):
        with Job("run", fresh.arguments(*overrides)) as job:
            job.until(lambda kind=kind: any(fresh.cache.glob(f"{kind}-*/*-000002.tar")), pause=0.002)
            job.signal(signal.SIGKILL)
        assert any(fresh.cache.glob(f"{kind}-*/build"))
    with Job("run", fresh.arguments(*overrides)) as job:
        job.until(lambda: steps_logged(fresh.output) > 47, pause=0.002)  # Among the steps with real pairs alone.
        job.signal(signal.SIGKILL)
    assert "Resuming after step" in run("run", fresh.arguments(*overrides)).ok().err
    assert contents(fresh.cache) == contents(cache)
    assert column(fresh.output, "kd") == column(output, "kd")
    assert contents(fresh.output / "checkpoints") == contents(output / "checkpoints")
