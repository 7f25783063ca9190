"""Runs jobs of real processes that a test can harm. Each rank is its own node, with no launcher, as under Slurm."""

import multiprocessing
import os
import signal
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dkd.cli.app import main
from dkd.tasks.lm import sample as lm_sample
from dkd.tasks.translation.data import picture_sample
from dkd.tasks.translation.data import sample as translation_sample
from dkd.tasks.vqa.data import sample as vqa_sample
from tests.conftest import Outcome, Project
from tests.tasks.lm.projects import LmProject
from tests.tasks.translation.pictures import Pictures
from tests.tasks.vqa.projects import BlipProject, VqaProject

TASKS = {"translation": (Project, translation_sample), "vqa": (VqaProject, vqa_sample)}
"""The project class and the sample corpus of each task that every fault is tried on."""
_FURTHER_TASKS = {
    "blip": (BlipProject, vqa_sample),
    "lm": (LmProject, lm_sample),
    "retrieval": (Pictures, picture_sample),
}
PATIENCE_SECONDS = 300
ENDLESS = ["train.steps=1000000", "train.checkpoint_every=1000000", "train.validate_every=1000000"]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.faults.preload", __name__])


def new_project(task, root):
    """Returns a project of the task that has its sample corpus, and nothing else yet."""
    project_class, sample = (TASKS | _FURTHER_TASKS)[task]
    project = project_class(root)
    sample.write(project.data)
    return project


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, is_alive=lambda: True, pause=0.02):
    """Polls until `condition` holds. It fails if the process that should bring that about dies, or takes too long."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert is_alive() or condition()
        assert time.monotonic() < deadline
        time.sleep(pause)


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_all_gone(processes):
    """Waits until each of the psutil processes has ended."""

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)))


def _run_rank(arguments, env, folder):
    """Runs dkd in a process group of its own, and appends its output to the files `out` and `err` in the folder."""
    os.setsid()
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    main(arguments)


class Job:
    """Starts a dkd command on some ranks. As a context manager, it kills any that are left at the end."""

    def __init__(self, command, arguments, ranks=1, **env):
        self.folder = tempfile.TemporaryDirectory()
        self.out = Path(self.folder.name, "out")
        self.err = Path(self.folder.name, "err")
        self.out.touch()
        self.err.touch()

        env |= {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", ""), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        self.ranks = []
        for rank in range(ranks):
            rank_env = env | {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
            process = _FORKS.Process(target=_run_rank, args=([command, *arguments], rank_env, self.folder.name))
            process.start()
            self.ranks.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        for rank in self.ranks:
            rank.join()
        self.folder.cleanup()

    def is_alive(self):
        return all(rank.is_alive() for rank in self.ranks)

    def until(self, condition, pause=0.02):
        """Waits for `condition`, and fails with the job's messages if a rank ends first."""
        try:
            wait_until(condition, self.is_alive, pause)
        except AssertionError:
            raise AssertionError(self.err.read_text()) from None

    def signal(self, signal_number, ranks=None):
        """Sends a signal to the ranks of these indices, or to all, and to their loader workers."""
        for process in self._select(ranks):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)

    def processes(self, rank):
        """Returns the psutil processes of a rank and of all that it has started."""
        process = psutil.Process(self.ranks[rank].pid)
        return [process, *process.children(recursive=True)]

    def finish(self, ranks=None):
        """Waits for the ranks of these indices, or for all, and returns the outcome. Their exit codes must agree."""
        processes = self._select(ranks)
        for process in processes:
            process.join(PATIENCE_SECONDS)
        codes = {process.exitcode for process in processes}
        assert len(codes) == 1 and None not in codes, self.err.read_text()
        return Outcome(codes.pop(), self.out.read_text(), self.err.read_text())

    def _select(self, ranks):
        return self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]


def run(command, arguments, ranks=1, **env):
    """Runs a job to its end, and returns its outcome."""
    with Job(command, arguments, ranks, **env) as job:
        return job.finish()
