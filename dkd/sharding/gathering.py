"""Keeps ranks in step while they predict with weights that are divided among them.

Ranks have different inputs, so they stop generating at different times, and may call different modules. Before each
gather they therefore agree on which weight it is for. A rank that has finished goes on giving its part to the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress
from dkd.weights.on_demand import Fetch


@contextmanager
def in_step(names: Sequence[str], gather: Fetch, ranks: Ranks) -> Iterator[Fetch]:
    """Turns `gather`, which all ranks must call alike, into a function that each may call as it needs."""
    numbers, nothing = {name: number for number, name in enumerate(names)}, len(names)

    def first_wanted(number: int) -> int:
        """The earliest in the model goes first, so a rank that is ahead waits, and then shares the others' gathers."""
        Progress.moved()
        return -ranks.largest(-number)

    def serve_until(number: int) -> None:
        while (first := first_wanted(number)) != number:
            gather(names[first])

    def fetch(name: str) -> torch.Tensor:
        serve_until(numbers[name])
        return gather(name)

    try:
        yield fetch
    except (Failure, OSError):  # The ranks share these afterwards. Any other error ends the job.
        serve_until(nothing)
        raise
    serve_until(nothing)
