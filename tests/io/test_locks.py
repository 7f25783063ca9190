"""Locks on a file system that has no flock."""

import errno
import fcntl
import os
import threading

import pytest

from dkd.errors import UserError
from dkd.io import locks


@pytest.fixture(autouse=True)
def _no_flock(monkeypatch):
    """Makes `flock` fail as it does on such a file system, and shortens the waits."""

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LOCK_WAIT_SECONDS", 2)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)


def test_a_living_job_keeps_its_lock_for_longer_than_a_lease(tmp_path):
    refusals = []

    def second_job():
        with pytest.raises(UserError, match="Another job is writing") as refusal, locks.locked(tmp_path):
            pass
        refusals.append(refusal)

    with locks.locked(tmp_path):
        job = threading.Thread(target=second_job)
        job.start()
        job.join()
        assert refusals and locks.is_locked(tmp_path)
    assert not locks.is_locked(tmp_path)


@pytest.mark.parametrize("wait", [False, True])
def test_a_job_that_died_on_another_node_blocks_nobody(tmp_path, wait):
    with locks.locked(tmp_path):
        (lease,) = tmp_path.glob(".lock*")
        left_behind = lease.read_text().replace(os.uname().nodename, "another-node")
    assert "another-node" in left_behind
    lease.write_text(left_behind)
    with locks.locked(tmp_path, wait=wait):
        assert "another-node" not in lease.read_text()


def test_a_whole_run_with_its_store(fresh):
    fresh("run", "train.steps=2", "tracking.uri=sqlite:///mlflow.db").ok()
    assert not list(fresh.root.parent.rglob("*.lease"))
