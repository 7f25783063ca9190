"""Stops a job between two pieces of work, when it is asked to, so that none of its work is lost.

A request is Ctrl-C, TERM, HUP or USR1 to any rank, or the file that `DKD_STOP_FILE` names. A batch script makes
that file, because USR1 would kill a launcher that stands between it and the ranks.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dkd.distributed.ranks import Ranks
from dkd.distributed.signals import handlers_restored, set_stop_handler
from dkd.errors import Stopped

STOP_FILE = "DKD_STOP_FILE"


@dataclass
class Stop:
    """Tracks requests to stop. A request is a signal's number, and 0 stands for none."""

    ranks: Ranks
    received_signal: int = 0
    """The last signal that this rank received."""
    agreed_signal: int = 0
    """The request that all ranks know of."""

    @property
    def is_agreed(self) -> bool:
        """Whether the ranks have already agreed to stop. Unlike `is_due`, this is not a collective."""
        return self.agreed_signal != 0

    def request(self) -> int:
        """Returns the signal with which this rank has been asked to stop, or 0. The stop file counts as USR1."""
        if self.received_signal:
            return self.received_signal
        stop_file = os.environ.get(STOP_FILE)
        if self.ranks.is_main and stop_file and Path(stop_file).exists():
            return signal.SIGUSR1
        return 0

    def is_due(self) -> bool:
        """Returns whether any rank has been asked to stop. Every rank must call it, and gets the same answer."""
        if not self.is_agreed:
            self.agreed_signal = self.ranks.max_over_ranks(self.request())
        return self.is_agreed

    def handle_signal(self, signum: int, frame: object) -> None:
        """Records a request. After Ctrl-C, any further signal interrupts at once."""
        if self.received_signal == signal.SIGINT:  # A launcher passes a second Ctrl-C on as TERM.
            raise KeyboardInterrupt
        self.received_signal = signum


@contextmanager
def deferring_stop(ranks: Ranks, describe_saved_work: Callable[[], str]) -> Iterator[Stop]:
    """Holds back requests to stop until the block ends, and then raises `Stopped` if there was one.

    The block should check `is_due` between its pieces of work, and end early if it is true. `describe_saved_work`
    returns a sentence for the message.
    """
    stop = Stop(ranks)
    with handlers_restored():
        set_stop_handler(stop.handle_signal)
        yield stop
        if stop.is_due():
            raise Stopped(f"{describe_saved_work()} The same command resumes from there.", stop.agreed_signal)
