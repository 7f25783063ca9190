"""Keeps the ranks in step while they predict with weights that are sharded across them.

Ranks have different inputs, so they stop generating at different times, and may call different modules. But gathering
a weight is a collective. So before each gather the ranks agree on which weight it is for, and a rank that has finished
goes on giving its shards to the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress
from dkd.weights.on_demand import WeightLoader


@contextmanager
def coordinate_gathers(names: Sequence[str], gather: WeightLoader, ranks: Ranks) -> Iterator[WeightLoader]:
    """Turns `gather`, which all ranks must call alike, into a loader that each rank may call as it needs.

    `names` are all the weights, in the model's order. The block ends on every rank only when the last has finished.
    """
    index_of_name = {name: index for index, name in enumerate(names)}
    finished_index = len(names)  # A rank that needs no more weights asks for this.

    def serve_other_ranks_until(wanted_index: int) -> None:
        # The earliest weight in the model goes first. So a rank that is ahead waits, and then gathers with the rest.
        while True:
            Progress.moved()
            earliest_index = -ranks.max_over_ranks(-wanted_index)  # This is the minimum over the ranks.
            if earliest_index == wanted_index:
                return
            gather(names[earliest_index])

    def load_weight(name: str) -> torch.Tensor:
        serve_other_ranks_until(index_of_name[name])
        return gather(name)

    try:
        yield load_weight
    except (Failure, OSError):  # The ranks share such an error afterwards. Any other error ends the job.
        serve_other_ranks_until(finished_index)
        raise
    serve_other_ranks_until(finished_index)
