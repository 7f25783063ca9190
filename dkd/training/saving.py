"""Writes checkpoints in a background thread, while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from dkd.distributed.ranks import Ranks
from dkd.runs.checkpoint import Checkpoints, OptimizerCounters, TrainState
from dkd.runs.shards import Pieces
from dkd.training.memory import free_host_memory

_MAX_FRACTION_OF_FREE_MEMORY = 0.5
"""The copies that a node's ranks make for a background write may take this much of its free memory."""
_ALIGNMENT_BYTES = 64


class CheckpointSaver:
    """Writes one checkpoint at a time. Leaving its `with` block waits for the last one.

    Every rank must call `save`, `save_before_validation` and `record_validation` together. Their `pieces` are this
    rank's parts of the checkpoint's tensors, by kind: weights or optimizer state.
    """

    def __init__(self, checkpoints: Checkpoints, keep: int, ranks: Ranks) -> None:
        self.checkpoints = checkpoints
        self.keep = keep
        self.ranks = ranks
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._executor.shutdown()
        if error is None:
            self.wait()

    def save(self, state: TrainState, pieces: dict[str, Pieces], counters: OptimizerCounters, *, is_last: bool) -> None:
        """Copies the pieces, starts writing the copy, and returns.

        If this is the run's last checkpoint, or any node lacks the memory for a copy, it writes the live tensors and
        returns only when they are on disk.
        """
        self.wait()
        node_bytes = sum(map(_count_bytes, pieces.values())) * self.ranks.count_on_node
        lacks_memory = node_bytes > _MAX_FRACTION_OF_FREE_MEMORY * free_host_memory()
        # If any rank must write its live tensors and wait, then all do.
        is_blocking = self.ranks.max_over_ranks(is_last or lacks_memory)
        if not is_blocking:
            pieces = {kind: _copy_to_host(kind_pieces) for kind, kind_pieces in pieces.items() if kind_pieces}

        self._pending_write = self._executor.submit(
            self.checkpoints.save, state.model_copy(), pieces, counters, self.keep, self.ranks.in_background()
        )
        if is_blocking:
            self.wait()

    def save_before_validation(
        self, state: TrainState, pieces: dict[str, Pieces], counters: OptimizerCounters, row: dict[str, Any]
    ) -> None:
        """Writes a checkpoint and waits for it, so that a validation that crashes loses nothing.

        The checkpoint holds the step's `row` of metrics, so that a resume can finish and log it.
        """
        self.wait()
        self.checkpoints.save(state, pieces, counters, self.keep, self.ranks, row)

    def record_validation(self, state: TrainState) -> None:
        """Adds the validation's outcome to the checkpoint that `save_before_validation` wrote."""
        self.ranks.on_main(lambda: self.checkpoints.record_validation(state, self.keep))

    def wait(self) -> None:
        """Waits for any write in progress, and raises its error if it failed."""
        write = self._pending_write
        self._pending_write = None
        if write:
            write.result()

    def raise_any_failure(self) -> None:
        """Raises the error of a background write that has already failed. It never waits."""
        if self._pending_write and self._pending_write.done():
            self._pending_write.result()


def _count_bytes(pieces: Pieces) -> int:
    return sum(piece.values.nbytes for piece in pieces.values())


def _copy_to_host(pieces: Pieces) -> Pieces:
    """Copies the pieces into one block of host memory, which is later freed whole."""
    slot_sizes = []
    for piece in pieces.values():
        padding = -piece.values.nbytes % _ALIGNMENT_BYTES  # It fills the slot up to the next aligned offset.
        slot_sizes.append(piece.values.nbytes + padding)
    # NumPy asks the kernel for huge pages, which are several times as quick to fill.
    block = torch.from_numpy(np.empty(sum(slot_sizes), np.uint8))

    copies = {}
    for (name, piece), slot in zip(pieces.items(), block.split(slot_sizes), strict=True):
        values = slot[: piece.values.nbytes].view(piece.values.dtype)
        values.copy_(piece.values)
        copies[name] = piece._replace(values=values)
    return copies
