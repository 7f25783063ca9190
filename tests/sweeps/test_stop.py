"""Real sweeps on Ray that get a signal, in each of the ways that users and schedulers send one."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil
import pytest

from dkd.sweeps.record import SweepRecord
from tests.faults.jobs import ENDLESS, assert_all_gone, steps_logged, wait_until
from tests.launching import DKD, finish, lengthy, needs_root, start
from tests.namespace import namespace
from tests.sweeps.files import sweep_arguments

pytestmark = needs_root


@contextmanager
def sweep_in_its_first_trial(project, folder):
    """Starts an endless sweep with no network, and yields its process, its first trial's folder and its children."""
    namespace_folder = folder / "closed"
    namespace_folder.mkdir()
    arguments = sweep_arguments(project, "space.loss.nst=[2,3]", "resources.concurrent=1", *ENDLESS)
    trial = project.output / "trials/001"
    with namespace(namespace_folder) as closed:
        sweep = start(closed.command(*DKD, "sweep", *arguments), process_group=0)
        try:
            wait_until(lambda: steps_logged(trial) > 3, lambda: sweep.poll() is None)
            yield sweep, trial, psutil.Process(sweep.pid).children(recursive=True)
        finally:
            sweep.kill()
        assert closed.tries() == {}


@pytest.mark.parametrize(
    ("signal_number", "to"),
    [
        (signal.SIGTERM, "group"),
        pytest.param(signal.SIGTERM, "command", marks=lengthy),
        pytest.param(signal.SIGTERM, "each", marks=lengthy),
        pytest.param(signal.SIGUSR1, "each", marks=lengthy),
        pytest.param(signal.SIGINT, "group", marks=lengthy),
    ],
)
def test_a_sweep_that_is_asked_to_stop_saves_its_trials_and_does_not_exit_0(cached, tmp_path, signal_number, to):
    with sweep_in_its_first_trial(cached, tmp_path) as (sweep, trial, processes):
        (os.killpg if to == "group" else os.kill)(sweep.pid, signal_number)
        for process in processes if to == "each" else []:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        outcome = finish(sweep)
        assert_all_gone(processes)
    assert (outcome.code, "unfinished" in outcome.err) == (128 + signal_number, True), outcome.err
    assert (trial / f"checkpoints/step-{steps_logged(trial):08d}").exists()
    assert [recorded.status for _, recorded in SweepRecord.of(cached.output).trials()] == ["waiting"]
    assert not (cached.output / "best.yaml").exists()


@lengthy
def test_a_trial_hears_a_signal_that_ray_is_shielded_from(cached, tmp_path):
    with sweep_in_its_first_trial(cached, tmp_path) as (sweep, trial, processes):
        next(process for process in processes if "train" in process.cmdline()).terminate()
        wait_until(lambda: "stopped: Step" in (trial / "output.log").read_text(), lambda: sweep.poll() is None)
    assert list(trial.glob("checkpoints/step-*"))
