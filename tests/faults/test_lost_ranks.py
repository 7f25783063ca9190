"""A dead, frozen, stuck or cut-off rank ends the job, and is named."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.conftest import column
from tests.faults.jobs import ENDLESS, Job, assert_all_gone, run, steps_logged, wait_until
from tests.launching import DKD, ON_CPU, finish, lengthy, needs_root, start


@pytest.mark.parametrize("dead", [0, 2])
def test_a_dead_rank(cached, dead):
    survivors = [rank for rank in range(3) if rank != dead]
    with Job("train", cached.arguments(*ENDLESS), ranks=3) as job:
        job.until(lambda: steps_logged(cached.output) >= 3)
        processes = [process for rank in range(3) for process in job.processes(rank)]
        os.kill(job.ranks[dead].pid, signal.SIGKILL)
        outcome = job.finish(survivors)
        assert_all_gone(processes)
    assert outcome.code == 1
    assert ("error: rank 2 on " if dead else "lost contact with rank 0 on ") in outcome.err


def test_a_rank_whose_reads_never_return(cached):
    with Job("train", cached.arguments(*ENDLESS, "timeouts.stall=30"), ranks=2) as job:
        job.until(lambda: steps_logged(cached.output) >= 3)
        processes = job.processes(0) + job.processes(1)
        processes[-1].suspend()
        outcome = job.finish()
        assert_all_gone(processes)
    assert outcome.code == 1
    assert "made no progress for 30 s (timeouts.stall)" in outcome.err
    assert re.search(r"rank 1 on \S+ at \S+multiprocessing", outcome.err)
    assert re.search(r"rank 0 on \S+ at \S+torch/distributed", outcome.err)


@lengthy
def test_a_job_that_is_suspended_as_a_whole_resumes(cached):
    with Job("train", cached.arguments(*ENDLESS, "timeouts.silence=5", "timeouts.stall=30"), ranks=2) as job:
        job.until(lambda: steps_logged(cached.output) >= 3)
        job.signal(signal.SIGSTOP)
        job.ranks[0].join(40)
        job.signal(signal.SIGCONT)
        job.ranks[0].join(8)
        assert job.is_alive(), job.err.read_text()


@lengthy
def test_the_launcher_leaves_no_frozen_rank_behind(cached):
    launcher = start([*DKD, "train", *cached.arguments(*ENDLESS, "timeouts.silence=8"), "--ranks=2"])
    wait_until(lambda: steps_logged(cached.output) >= 3, lambda: launcher.poll() is None)
    processes = psutil.Process(launcher.pid).children(recursive=True)
    next(rank for rank in psutil.Process(launcher.pid).children() if rank.environ()["RANK"] == "1").suspend()
    outcome = finish(launcher)
    assert outcome.code == 1
    assert "error: rank 1 on " in outcome.err and "stopped answering 8 s ago" in outcome.err
    assert_all_gone(processes)


@pytest.fixture
def nodes():
    """Yields the names of two network namespaces that have nothing but a link to each other."""
    names = [f"dkd-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{host}/30", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@needs_root
@lengthy
def test_cutting_the_link_between_two_nodes_ends_both_and_a_restart_finishes(cached, nodes):
    def start_both(*overrides):
        command = [*DKD, "train", *cached.arguments(*ENDLESS, "train.checkpoint_every=2", *overrides)]
        job = ON_CPU | {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "LOCAL_RANK": "0"}
        # No interface is named, and the main node takes its own name for loopback, as Debian's /etc/hosts has it.
        command = ["env", "--unset=GLOO_SOCKET_IFNAME", *command]
        return [
            start(["ip", "netns", "exec", node, *command], job | {"RANK": str(rank), "MASTER_ADDR": main})
            for rank, (node, main) in enumerate(zip(nodes, ("127.0.1.1", "192.0.2.1"), strict=True))
        ]

    ranks = start_both("timeouts.silence=8")
    wait_until(lambda: steps_logged(cached.output) >= 5, lambda: all(rank.poll() is None for rank in ranks))
    ip("-n", nodes[1], "link", "set", "wire", "down")
    first, second = map(finish, ranks)
    assert (first.code, second.code) == (1, 1)
    assert "error: rank 1 on " in first.err and "cut off" in first.err
    assert "lost contact with rank 0" in second.err

    ip("-n", nodes[1], "link", "set", "wire", "up")
    length = f"train.steps={steps_logged(cached.output) + 3}"
    first, _ = (finish(rank).ok() for rank in start_both(length))
    assert "Resuming after step" in first.err
    assert json.loads((cached.output / "results.json").read_text())["world_size"] == 2
    run("train", cached.arguments(*ENDLESS, length, f"output={cached.root / 'whole'}"), ranks=2).ok()
    assert column(cached.output, "loss") == column(cached.root / "whole", "loss")
