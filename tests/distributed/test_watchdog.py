"""The watchdog's diagnosis names the right ranks. `tests/faults` has jobs whose ranks really die and hang."""

import pytest
import torch.distributed as dist

from dkd.config.recipe import Timeouts
from dkd.distributed.watchdog import Heartbeat, Watchdog

BEATING = [Heartbeat(beat=1)] * 3


@pytest.fixture
def watchdog():
    """Gives rank 1's watchdog in a job of three. Its threads have ended, so it judges only what a test shows it."""
    watchdog = Watchdog(dist.HashStore(), 1, ["a", "b", "c"])
    watchdog.close()
    watchdog.timeouts = Timeouts(silence=20, stall=30)
    return watchdog


def test_a_silent_rank_is_named_only_after_the_timeout(watchdog):
    assert watchdog._diagnose(BEATING, [0, 0, 19], 0) is None
    assert watchdog._diagnose(BEATING, [0, 0, 20], 0).startswith("rank 2 on c stopped answering 20 s ago")


def test_a_broken_connection_shortens_the_wait(watchdog):
    watchdog.has_broken_connection = True
    assert watchdog._diagnose(BEATING, [0, 0, 4], 0) is None
    assert "rank 2 on c" in watchdog._diagnose(BEATING, [0, 0, 5], 0)


def test_a_rank_that_does_not_hear_itself_has_lost_the_main_node(watchdog):
    assert watchdog._diagnose(BEATING, [20, 19, 20], 0).startswith("rank 1 on b lost contact with rank 0 on a")


def test_a_stall_names_the_odd_rank_first(watchdog):
    heartbeats = [Heartbeat(location=location) for location in ("waits.py:1", "hangs.py:2", "waits.py:1")]
    assert watchdog._diagnose(heartbeats, [0, 0, 0], 4) is None
    diagnosis = watchdog._diagnose(heartbeats, [0, 0, 0], 5)
    assert diagnosis.endswith("with rank 1 on b at hangs.py:2; rank 0 on a, rank 2 on c at waits.py:1")


def test_another_ranks_diagnosis_is_taken_over(watchdog):
    assert watchdog._diagnose([Heartbeat(diagnosis="the cause"), *BEATING[1:]], [0, 0, 20], 0) == "the cause"
