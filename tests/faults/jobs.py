"""Jobs of real processes that a test can harm. Each rank is its own node, with no launcher, as under Slurm."""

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
PATIENCE_SECONDS = 300
ENDLESS = ["train.steps=1000000", "train.checkpoint_every=1000000", "train.validate_every=1000000"]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.faults.preload", __name__])


def new_project(task, root):
    others = {"blip": (BlipProject, vqa_sample), "lm": (LmProject, lm_sample), "retrieval": (Pictures, picture_sample)}
    kind, sample = (TASKS | others)[task]
    project = kind(root)
    sample.write(project.data)
    return project


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, is_alive=lambda: True, pause=0.02):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert is_alive() or condition()
        assert time.monotonic() < deadline
        time.sleep(pause)


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_all_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)))


def _rank(arguments, env, folder):
    os.setsid()
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    main(arguments)


class Job:
    def __init__(self, command, arguments, ranks=1, **env):
        self.folder = tempfile.TemporaryDirectory()
        self.out, self.err = (Path(self.folder.name, name) for name in ("out", "err"))
        self.out.touch()
        self.err.touch()
        env |= {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", ""), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        self.ranks = []
        for rank in range(ranks):
            mine = env | {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
            self.ranks.append(_FORKS.Process(target=_rank, args=([command, *arguments], mine, self.folder.name)))
            self.ranks[-1].start()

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
        try:
            wait_until(condition, self.is_alive, pause)
        except AssertionError:
            raise AssertionError(self.err.read_text()) from None

    def signal(self, number, ranks=None):
        """To the loader workers too."""
        for rank in range(len(self.ranks)) if ranks is None else ranks:
            with suppress(ProcessLookupError):
                os.killpg(self.ranks[rank].pid, number)

    def processes(self, rank):
        process = psutil.Process(self.ranks[rank].pid)
        return [process, *process.children(recursive=True)]

    def finish(self, ranks=None):
        """The ranks must agree on their exit code."""
        ending = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        for rank in ending:
            rank.join(PATIENCE_SECONDS)
        codes = {rank.exitcode for rank in ending}
        assert len(codes) == 1 and None not in codes, self.err.read_text()
        return Outcome(codes.pop(), self.out.read_text(), self.err.read_text())


def run(command, arguments, ranks=1, **env):
    with Job(command, arguments, ranks, **env) as job:
        return job.finish()
