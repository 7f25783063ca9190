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
from dkd.distributed.signals import handlers_restored, listen
from dkd.errors import Stopped

STOP_FILE = "DKD_STOP_FILE"


@dataclass
class Stop:
    ranks: Ranks
    received: int = 0
    agreed: int = 0

    def request(self) -> int:
        """The signal with which this rank has been asked to stop, or 0."""
        file = os.environ.get(STOP_FILE)
        warned = self.ranks.is_main and file and Path(file).exists()
        return self.received or (signal.SIGUSR1 if warned else 0)

    def is_due(self) -> bool:
        """Collective: every rank gets the same answer."""
        self.agreed = self.agreed or self.ranks.largest(self.request())
        return bool(self.agreed)

    def note(self, number: int, _: object) -> None:
        if self.received == signal.SIGINT:  # A launcher passes a second Ctrl-C on as TERM.
            raise KeyboardInterrupt
        self.received = number


@contextmanager
def deferred(ranks: Ranks, kept: Callable[[], str]) -> Iterator[Stop]:
    """In this block a signal only makes `is_due` true, and the job stops when the block ends."""
    stop = Stop(ranks)
    with handlers_restored():
        listen(stop.note)
        yield stop
        if stop.is_due():
            raise Stopped(f"{kept()} The same command resumes from there.", stop.agreed)
