"""Lets the ranks agree on a stop or a failure between two steps, with no extra collective.

A step sums its loss terms over the ranks anyway. Each rank appends a few flags to those terms.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dkd.distributed.ranks import Ranks
from dkd.distributed.signals import SIGNALS
from dkd.distributed.stopping import Stop
from dkd.errors import Failure


@dataclass
class Agreement:
    """Holds this rank's failure or request to stop, until a step carries it to the other ranks."""

    ranks: Ranks
    stop: Stop
    failure: Failure | OSError | None = None

    @contextmanager
    def postpone_failure(self) -> Iterator[None]:
        """Catches a failure of the block on this rank, so that all ranks raise it at the next `settle`."""
        try:
            yield
        except (Failure, OSError) as error:
            self.failure = self.failure or error

    def flags(self) -> list[bool]:
        """Returns whether this rank has failed, followed by whether it has received each of the `SIGNALS`."""
        received_signal = self.stop.request()
        return [self.failure is not None, *(received_signal == signal for signal in SIGNALS)]

    def settle(self, flag_counts: Sequence[float]) -> None:
        """Raises any rank's failure, or records any rank's request to stop, given the `flags` summed over the ranks."""
        failure_count, *signal_counts = flag_counts
        if failure_count:
            # Only the rank that failed has the error, and `together` raises it on all the others too.
            with self.ranks.together():
                if self.failure:
                    raise self.failure

        received_signals = [signal for signal, count in zip(SIGNALS, signal_counts, strict=True) if count]
        # Of several signals the highest wins, as in `Stop.is_due`. With none, 0 says that the job goes on.
        self.stop.agreed_signal = max(received_signals, default=0)
