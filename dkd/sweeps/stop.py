"""Passes a request to stop on to a sweep's jobs, which each save a checkpoint."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dkd.distributed.signals import handlers_restored, listen
from dkd.distributed.stopping import STOP_FILE


@dataclass
class SweepStop:
    file: Path
    received: int = 0

    @property
    def signal(self) -> int:
        """0 until it is asked."""
        return self.received or (signal.SIGUSR1 if self.file.exists() else 0)

    def listen(self) -> None:
        listen(self._note)

    def _note(self, number: int, _: object) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        self.file.touch()


@contextmanager
def stoppable(scratch: Path) -> Iterator[SweepStop]:
    """A batch script has a file of its own."""
    stop = SweepStop(Path(os.environ.get(STOP_FILE) or scratch / "stop"))
    with handlers_restored():
        stop.listen()
        yield stop
