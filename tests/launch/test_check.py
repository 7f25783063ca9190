"""The checks of `dkd submit --check`, on two ranks. `test_slurm.py` submits them."""

import re
import subprocess

import pytest

from tests.launching import DKD, ON_CPU, accelerate, launch


def check_nodes(project, flock=None):
    """Runs the checks on two ranks. `flock`, if given, is the body of a C function that replaces the system's."""
    env = ON_CPU
    if flock:
        source = f"#include <errno.h>\nint flock(int file, int operation) {{ {flock} }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "flock.so"], input=source, text=True, check=True)
        env = ON_CPU | {"LD_PRELOAD": "./flock.so"}
    return launch([*accelerate(2), *DKD[1:], "check-nodes", *project.arguments()], env)


@pytest.mark.parametrize(("flock", "kind"), [(None, "flock"), ("errno = ENOSYS; return -1;", "a lease file")])
def test_it_reports_the_kind_of_lock_and_the_all_reduces_bandwidth_and_transport(fresh, flock, kind):
    report = check_nodes(fresh, flock).ok().out
    assert re.search(rf"ok      a lock in the run folder \(.*\): {kind}", report)
    assert float(re.search(r"all-reduce \(.*\): ([\d.]+) GB/s over gloo's TCP on lo", report)[1]) > 0
    assert not [*fresh.output.iterdir(), *fresh.cache.iterdir()]


def test_locks_that_other_nodes_do_not_see_fail_it(fresh):
    outcome = check_nodes(fresh, "return 0;")
    assert outcome.code
    assert re.search(r"FAILED  a lock in the cache, on .*: It took a lock that the first node held", outcome.out)
