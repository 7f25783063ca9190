"""How ranks agree on a stop or a failure between two steps, with no collective of their own.

Each rank adds a few flags to the loss terms that a step sums over the ranks anyway.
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
    ranks: Ranks
    stop: Stop
    failure: Failure | OSError | None = None

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """If the block fails on this rank, all ranks fail at the next `settle`."""
        try:
            yield
        except (Failure, OSError) as error:
            self.failure = self.failure or error

    def flags(self) -> list[bool]:
        request = self.stop.request()
        return [self.failure is not None, *(request == number for number in SIGNALS)]

    def settle(self, totals: Sequence[float]) -> None:
        """Given each of the `flags`, summed over the ranks."""
        failures, *requests = totals
        if failures:
            with self.ranks.together():
                if self.failure:
                    raise self.failure
        self.stop.agreed = max(number if count else 0 for number, count in zip(SIGNALS, requests, strict=True))
