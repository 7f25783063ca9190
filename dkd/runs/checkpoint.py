"""Checkpoints: fp32 tensors by parameter name, in pieces, so that any layout can resume from any other's.

Batches, the rate and the random states all follow from the seed and the step, so the step stands for them. Frozen
weights are stored once for all steps. A method that takes `ranks` is collective.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel
from safetensors import SafetensorError

from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import Document, Unreadable, atomic, discard, naming, scratch_of
from dkd.io.writes import watching_writes
from dkd.reporting.progress import log
from dkd.runs.shards import INDEX, Index, Pieces, StoredTensors, write_pieces

WEIGHTS, OPTIMIZER, STATE, FROZEN = "weights", "optimizer", "state.json", "frozen"


class TrainState(BaseModel):
    """How far training has come, and how validation has gone."""

    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    validations_since_best: int = 0

    def record(self, score: float, sign: int = 1) -> None:
        """A tie goes to the later weights, but is no improvement. `sign` is -1 where lower is better."""
        improved = self.best_score is None or sign * score > sign * self.best_score
        self.validations_since_best = 0 if improved else self.validations_since_best + 1
        if improved or score == self.best_score:
            self.best_step, self.best_score = self.step, score

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience


class OptimizerCounters(BaseModel):
    updates: int
    """Fewer than the steps where fp16 overflowed."""
    loss_scale: float | None


class Checksums(Document):
    NEWEST_VERSION: ClassVar[int] = 2
    """Version 2 is sharded, and has buffers, no frozen weights, and a `best_score` by today's measures."""

    files: dict[str, str]
    """The SHA-256 of each other file in the folder."""
    checksum: str = ""
    """Of the rest of this file, in which a changed digit would still be JSON."""

    def digest(self) -> str:
        return digests.of_values([self.model_dump(exclude={"checksum"}, exclude_defaults=True)])

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None where it is missing or damaged."""
        try:
            state = cls.read(folder / STATE)
        except (FileNotFoundError, Unreadable):
            return None
        return state if state.checksum == state.digest() else None


class CheckpointInfo(Checksums):
    standing: TrainState
    optimizer: OptimizerCounters
    unvalidated_row: dict[str, Any] | None = None
    """The step's line of metrics, until the validation that is due at this step has been made."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def latest(self, ranks: Ranks) -> CheckpointInfo | None:
        """The newest checkpoint that is whole."""
        steps = ranks.on_main(self.steps)
        for step in reversed(steps):
            if not (damaged := self.damage(step, ranks, WEIGHTS, OPTIMIZER)):
                if step != steps[-1]:
                    log.warning(f"Falling back to the checkpoint of step {step:,}.")
                state = ranks.on_main(partial(CheckpointInfo.read, self.path(step) / STATE))
                return self._with_a_whole_best(state, ranks)
            log.warning(f"{damaged} is damaged or missing.")
        if steps:
            raise UserError(f"No checkpoint in {self.folder} is whole. Restore one, or delete them to begin again.")
        return None

    def _with_a_whole_best(self, state: CheckpointInfo, ranks: Ranks) -> CheckpointInfo:
        step, best = state.standing.step, state.standing.best_step
        if best not in (0, step) and self.damage(best, ranks, WEIGHTS):
            log.warning(f"The best checkpoint, {self.path(best)}, is gone or damaged.")
            state.standing = TrainState(step=step)
        return state

    def quarantine_after(self, step: int) -> None:
        """A run falls back past these, and will write their steps again."""
        for path in (self.path(later) for later in self.steps() if later > step):
            if (aside := path.with_name(f"damaged-{path.name}")).exists():
                discard(aside)
            log.info(f"{path} is now {path.rename(aside).name}, and can be deleted.")

    def tensors(self, step: int) -> StoredTensors:
        """A step's weights, buffers and moments, and the frozen weights."""
        frozen = [self.folder / FROZEN] if (self.folder / FROZEN).exists() else []
        return StoredTensors.in_folders(*frozen, self.path(step))

    def latest_weight_names(self) -> list[str] | None:
        """Returns the names of the tensors in the newest checkpoint that can be read, or None if there is none."""
        for step in reversed(self.steps()):
            with suppress(UserError, OSError, ValueError, SafetensorError):
                return list(self.tensors(step).shapes)
        return None

    def damage(self, step: int, ranks: Ranks, *kinds: str) -> Path | None:
        """The first file that is not as it was written, of the state, the index and these kinds."""
        return _damage(self.path(step), CheckpointInfo, kinds, ranks)

    def refuse_damaged_frozen_weights(self, ranks: Ranks) -> None:
        if damaged := _damage(self.folder / FROZEN, Checksums, (WEIGHTS,), ranks):
            raise UserError(
                f"{damaged} is damaged or missing, and every checkpoint needs it. "
                f"Restore it, or delete {self.folder} to begin again."
            )

    def save_frozen(self, weights: Pieces, ranks: Ranks) -> None:
        _write(self.folder / FROZEN, {WEIGHTS: weights}, Checksums, ranks)

    def save(
        self,
        train_state: TrainState,
        pieces: dict[str, Pieces],
        counters: OptimizerCounters,
        keep: int,
        ranks: Ranks,
        unvalidated_row: dict[str, Any] | None = None,
    ) -> None:
        """`pieces` are this rank's, by kind."""
        ranks.on_main(self._delete_leftovers)
        state = partial(CheckpointInfo, standing=train_state, optimizer=counters, unvalidated_row=unvalidated_row)
        _write(self.path(train_state.step), pieces, state, ranks)
        ranks.on_main(lambda: self._keep_only(keep))

    def record_validation(self, train_state: TrainState, keep: int) -> None:
        """Brings a checkpoint that was saved before its step's validation up to date."""
        path = self.path(train_state.step) / STATE
        state = CheckpointInfo.read(path)
        state.standing = train_state
        state.unvalidated_row = None
        state.checksum = state.digest()
        state.write(path)
        self._keep_only(keep)

    def _delete_leftovers(self) -> None:
        for leftover in self.folder.glob(".step-*"):  # Of a job that was killed while it saved or deleted.
            shutil.rmtree(leftover, ignore_errors=True)  # As in `discard`.

    def _keep_only(self, keep: int) -> None:
        steps = self.steps()
        # Each kept checkpoint's own best stays too, so that a run that falls back to it ends the same.
        states = (CheckpointInfo.of(self.path(step)) for step in steps[-keep:])
        best = {state.standing.best_step for state in states if state}
        for step in steps[:-keep]:
            if step not in best:
                discard(self.path(step))


def _write(folder: Path, pieces: dict[str, Pieces], new_state: Callable[..., Checksums], ranks: Ranks) -> None:
    """The folder gets its name once every rank's files are on disk."""
    scratch = scratch_of(folder)
    with ExitStack() as unfinished:
        with ranks.together():
            if ranks.is_main:
                unfinished.enter_context(atomic(folder)).mkdir()
        ranks.wait_for(scratch)
        with ranks.together(), naming(folder), watching_writes(scratch):
            index = Index.joined(write_pieces(scratch, kind, own, ranks) for kind, own in pieces.items())
            files = {name: digests.of_file(scratch / name) for name in index.ranges}
        indices, by_rank = zip(*ranks.gather((index, files)), strict=True)
        with ranks.together(), naming(folder):
            if ranks.is_main:
                (scratch / INDEX).write_text(Index.joined(indices).model_dump_json(), encoding="utf-8")
                files = {name: digest for own in by_rank for name, digest in own.items()}
                files[INDEX] = digests.of_file(scratch / INDEX)
                state = new_state(format_version=Checksums.NEWEST_VERSION, files=files)
                state.checksum = state.digest()
                state.write(scratch / STATE)
                unfinished.close()


def _damage(folder: Path, kind: type[Checksums], prefixes: tuple[str, ...], ranks: Ranks) -> Path | None:
    """Each rank checks its share of the files."""
    if not (state := ranks.on_main(lambda: kind.of(folder))):
        return folder / STATE
    ranks.wait_for(folder / STATE)
    paths = [folder / name for name in sorted(state.files) if name.startswith((INDEX, *prefixes))]
    with ranks.together():
        mine = paths[ranks.index :: ranks.count]
        damaged = [path for path in mine if not path.is_file() or digests.of_file(path) != state.files[path.name]]
    return min((path for own in ranks.gather(damaged) for path in own), default=None)
