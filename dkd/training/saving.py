"""Writes checkpoints while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from dkd.distributed.ranks import Ranks
from dkd.runs.checkpoint import Checkpoints, OptimizerCounters, TrainState
from dkd.runs.shards import Pieces
from dkd.training.memory import free_host_memory

_SHARE_OF_FREE_MEMORY, _ALIGNMENT = 0.5, 64


class Saver:
    """One checkpoint is written at a time. Leaving the `with` block waits for it."""

    def __init__(self, checkpoints: Checkpoints, keep: int, ranks: Ranks) -> None:
        self.checkpoints, self.keep, self.ranks = checkpoints, keep, ranks
        self._thread, self._writing = ThreadPoolExecutor(1), list[Future[None]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._thread.shutdown()
        if error is None:
            self.wait()

    def save(self, state: TrainState, pieces: dict[str, Pieces], counters: OptimizerCounters, *, is_last: bool) -> None:
        """Collective. Where the host has room for a copy of this rank's `pieces`, it returns once that is made."""
        self.wait()
        size = sum(piece.values.nbytes for own in pieces.values() for piece in own.values())
        lacks_room = size * self.ranks.on_this_node > _SHARE_OF_FREE_MEMORY * free_host_memory()
        if not (waits := self.ranks.largest(is_last or lacks_room)):
            pieces = {kind: _copy(own) for kind, own in pieces.items() if own}
        job = state.model_copy(), pieces, counters, self.keep, self.ranks.in_background()
        self._writing.append(self._thread.submit(self.checkpoints.save, *job))
        if waits:
            self.wait()

    def save_before_validation(
        self, state: TrainState, pieces: dict[str, Pieces], counters: OptimizerCounters, row: dict[str, Any]
    ) -> None:
        """Collective. It returns once the checkpoint is on disk, so that a validation that crashes loses nothing."""
        self.wait()
        self.checkpoints.save(state, pieces, counters, self.keep, self.ranks, row)

    def record_validation(self, state: TrainState) -> None:
        """Collective. It follows `save_before_validation`."""
        self.ranks.on_main(lambda: self.checkpoints.record_validation(state, self.keep))

    def wait(self) -> None:
        while self._writing:
            self._writing.pop().result()

    def raise_any_failure(self) -> None:
        if self._writing and self._writing[0].done():
            self._writing[0].result()


def _copy(pieces: Pieces) -> Pieces:
    """In one block, which is freed whole. NumPy asks for huge pages, which are several times as quick to fill."""
    sizes = [piece.values.nbytes + -piece.values.nbytes % _ALIGNMENT for piece in pieces.values()]
    block, copies = torch.from_numpy(np.empty(sum(sizes), np.uint8)), {}
    for (name, piece), room in zip(pieces.items(), block.split(sizes), strict=True):
        copy = room[: piece.values.nbytes].view(piece.values.dtype)
        copies[name] = piece._replace(values=copy.copy_(piece.values))
    return copies
