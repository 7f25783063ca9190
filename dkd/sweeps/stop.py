"""Passes a request to stop on to a sweep's jobs, each of which then saves a checkpoint.

The jobs may be on other nodes, where no signal reaches them. So the request is a file that they all watch.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dkd.distributed.signals import handlers_restored, set_stop_handler
from dkd.distributed.stopping import STOP_FILE


@dataclass
class SweepStop:
    """Knows whether a sweep has been asked to stop, by a signal or by its stop file."""

    file: Path
    received_signal: int = 0

    @property
    def signal(self) -> int:
        """The signal that asked the sweep to stop, or 0 if none has. The stop file alone counts as Slurm's USR1."""
        if self.received_signal:
            return self.received_signal
        return signal.SIGUSR1 if self.file.exists() else 0

    @property
    def is_requested(self) -> bool:
        return self.signal != 0

    def listen(self) -> None:
        """Installs the signal handlers."""
        set_stop_handler(self._handle_signal)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if self.received_signal == signal.SIGINT:
            raise KeyboardInterrupt  # After a Ctrl-C, a second signal does not wait for checkpoints.
        self.received_signal = signal_number
        self.file.touch()


@contextmanager
def listening_for_stop(scratch: Path) -> Iterator[SweepStop]:
    """Turns signals into a request to stop. The stop file is the batch script's, or else one in `scratch`."""
    stop = SweepStop(Path(os.environ.get(STOP_FILE) or scratch / "stop"))
    with handlers_restored():
        stop.listen()
        yield stop
