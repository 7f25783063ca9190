"""Saves and checks checkpoints: fp32 tensors by parameter name, in pieces, so that any layout resumes from any other's.

    checkpoints/step-00000100/   weights*.safetensors, optimizer*.safetensors, index.json and state.json
    checkpoints/frozen/          the frozen weights, stored once for all steps

Batches, the learning rate and the random states all follow from the seed and the step, so only the step is stored.
Every rank must call a function that takes `ranks`.

The fields of the pydantic models here are the keys of `state.json`, and so keep their names and their order.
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
from dkd.io.storage import (
    DamagedFileError,
    JsonDocument,
    atomic_write,
    discard_folder,
    naming_write_errors,
    scratch_path,
)
from dkd.io.writes import watching_writes
from dkd.reporting.progress import log
from dkd.runs.shards import INDEX, Index, Pieces, StoredTensors, write_pieces

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
STATE = "state.json"
FROZEN = "frozen"


class TrainState(BaseModel):
    """How far training has come, and how validation has gone."""

    step: int = 0
    best_step: int = 0
    """The step with the best validation score, or 0 if there is none yet."""
    best_score: float | None = None
    validations_since_best: int = 0

    def record(self, score: float, sign: int = 1) -> None:
        """Takes in the current step's validation score. `sign` is -1 where a lower score is better.

        A tie goes to the later weights, but does not count as an improvement.
        """
        has_improved = self.best_score is None or sign * score > sign * self.best_score
        self.validations_since_best = 0 if has_improved else self.validations_since_best + 1
        if has_improved or score == self.best_score:
            self.best_step = self.step
            self.best_score = score

    def has_run_out_of_patience(self, patience: int | None) -> bool:
        """Returns whether so many validations have brought no improvement that training should stop."""
        return patience is not None and self.validations_since_best >= patience


class OptimizerCounters(BaseModel):
    """The part of the optimizer's state that is not tensors."""

    updates: int
    """The number of updates so far. It is less than the step if fp16 has overflowed."""
    loss_scale: float | None


class Checksums(JsonDocument):
    """The part of `state.json` by which a folder of tensors is checked."""

    NEWEST_VERSION: ClassVar[int] = 2
    """Version 2 is sharded, and has buffers, no frozen weights, and a `best_score` by today's measures."""

    files: dict[str, str]
    """The SHA-256 of each other file in the folder."""
    checksum: str = ""
    """The digest of the rest of this file, in which a changed digit would still be valid JSON."""

    def digest(self) -> str:
        # Defaults are left out, so that a field that a later release adds does not change an older file's digest.
        return digests.of_values([self.model_dump(exclude={"checksum"}, exclude_defaults=True)])

    def write_into(self, folder: Path) -> None:
        """Writes the folder's `state.json`, with its checksum brought up to date."""
        self.checksum = self.digest()
        self.write(folder / STATE)

    @classmethod
    def read_if_intact(cls, folder: Path) -> Self | None:
        """Returns the folder's `state.json`, or None if that is missing or damaged."""
        try:
            state = cls.read(folder / STATE)
        except (FileNotFoundError, DamagedFileError):
            return None
        return state if state.checksum == state.digest() else None


class CheckpointInfo(Checksums):
    """The `state.json` of one step's checkpoint."""

    standing: TrainState
    """The step, and the best validation so far."""
    optimizer: OptimizerCounters
    unvalidated_row: dict[str, Any] | None = None
    """The step's line of metrics, for as long as the validation that is due at this step has not been made."""


@dataclass(frozen=True)
class Checkpoints:
    """A run's folder of checkpoints."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, whole or not, from first to last."""
        suffixes = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def latest(self, ranks: Ranks) -> CheckpointInfo | None:
        """Returns the newest checkpoint that is whole, or None if there are none. It refuses if all are damaged."""
        steps = ranks.on_main(self.steps)
        if not steps:
            return None

        for step in reversed(steps):
            damaged_path = self.find_damaged_file(step, ranks, WEIGHTS, OPTIMIZER)
            if damaged_path:
                log.warning(f"{damaged_path} is damaged or missing.")
                continue

            if step != steps[-1]:
                log.warning(f"Falling back to the checkpoint of step {step:,}.")
            checkpoint = ranks.on_main(partial(CheckpointInfo.read, self.path(step) / STATE))
            self._forget_damaged_best(checkpoint, ranks)
            return checkpoint
        raise UserError(f"No checkpoint in {self.folder} is whole. Restore one, or delete them to begin again.")

    def _forget_damaged_best(self, checkpoint: CheckpointInfo, ranks: Ranks) -> None:
        """Makes the search for the best step begin again, if the best step's weights can no longer be exported."""
        step = checkpoint.standing.step
        best_step = checkpoint.standing.best_step
        # 0 means that there is no best step yet, and the caller has already checked the checkpoint's own step.
        has_earlier_best = best_step not in (0, step)
        if has_earlier_best and self.find_damaged_file(best_step, ranks, WEIGHTS):
            log.warning(f"The best checkpoint, {self.path(best_step)}, is gone or damaged.")
            checkpoint.standing = TrainState(step=step)

    def tensors(self, step: int) -> StoredTensors:
        """Opens a step's weights, buffers and optimizer moments, together with the frozen weights."""
        if (self.folder / FROZEN).exists():
            return StoredTensors.in_folders(self.folder / FROZEN, self.path(step))
        return StoredTensors.in_folders(self.path(step))

    def latest_weight_names(self) -> list[str] | None:
        """Returns the names of the tensors in the newest checkpoint that can be read, or None if there is none."""
        for step in reversed(self.steps()):
            with suppress(UserError, OSError, ValueError, SafetensorError):
                return list(self.tensors(step).shapes)
        return None

    def find_damaged_file(self, step: int, ranks: Ranks, *kinds: str) -> Path | None:
        """Returns a step's first file that is not as it was written, or None.

        It checks the state, the index, and the tensors of these `kinds`: `WEIGHTS` or `OPTIMIZER`.
        """
        return _find_damaged_file(self.path(step), CheckpointInfo, kinds, ranks)

    def refuse_damaged_frozen_weights(self, ranks: Ranks) -> None:
        damaged_path = _find_damaged_file(self.folder / FROZEN, Checksums, (WEIGHTS,), ranks)
        if damaged_path:
            raise UserError(
                f"{damaged_path} is damaged or missing, and every checkpoint needs it. "
                f"Restore it, or delete {self.folder} to begin again."
            )

    def save_frozen(self, weights: Pieces, ranks: Ranks) -> None:
        """Writes the frozen weights, of which each rank gives its share."""
        _write_folder(self.folder / FROZEN, {WEIGHTS: weights}, Checksums, ranks)

    def save(
        self,
        train_state: TrainState,
        pieces: dict[str, Pieces],
        counters: OptimizerCounters,
        keep: int,
        ranks: Ranks,
        unvalidated_row: dict[str, Any] | None = None,
    ) -> None:
        """Writes the checkpoint of `train_state.step`, and deletes the older ones that are no longer needed.

        Args:
            train_state: The state after the step.
            pieces: This rank's pieces of the tensors, under `WEIGHTS` and `OPTIMIZER`.
            counters: The rest of the optimizer's state.
            keep: How many of the newest checkpoints to keep.
            ranks: The job's ranks.
            unvalidated_row: The step's line of metrics, if its validation is still to be made.
        """
        ranks.on_main(self._delete_leftovers)
        make_state = partial(CheckpointInfo, standing=train_state, optimizer=counters, unvalidated_row=unvalidated_row)
        _write_folder(self.path(train_state.step), pieces, make_state, ranks)
        ranks.on_main(lambda: self._delete_old(keep))

    def record_validation(self, train_state: TrainState, keep: int) -> None:
        """Updates a checkpoint that was saved before its step's validation."""
        folder = self.path(train_state.step)
        checkpoint = CheckpointInfo.read(folder / STATE)
        checkpoint.standing = train_state
        checkpoint.unvalidated_row = None
        checkpoint.write_into(folder)
        self._delete_old(keep)

    def quarantine_after(self, step: int) -> None:
        """Renames the checkpoints after `step`, which the run has fallen back past and will write again."""
        for later_step in self.steps():
            if later_step <= step:
                continue
            path = self.path(later_step)
            new_path = path.with_name(f"damaged-{path.name}")
            if new_path.exists():
                discard_folder(new_path)
            path.rename(new_path)
            log.info(f"{path} is now {new_path.name}, and can be deleted.")

    def _delete_leftovers(self) -> None:
        """Deletes the hidden folders of a job that was killed while it saved or deleted a checkpoint."""
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)  # NFS keeps a file that some process still has open.

    def _delete_old(self, keep: int) -> None:
        """Deletes old checkpoints. It keeps the newest `keep`, and the best step that each kept checkpoint names."""
        steps = self.steps()

        # With its best step still there, a run that falls back to any kept checkpoint gets the same result.
        best_steps = set()
        for step in steps[-keep:]:
            checkpoint = CheckpointInfo.read_if_intact(self.path(step))
            if checkpoint:
                best_steps.add(checkpoint.standing.best_step)

        for step in steps[:-keep]:
            if step not in best_steps:
                discard_folder(self.path(step))


def _write_folder(
    folder: Path, pieces_by_kind: dict[str, Pieces], make_state: Callable[..., Checksums], ranks: Ranks
) -> None:
    """Writes every rank's pieces, their index and the state. The folder gets its name once all of it is on disk.

    `pieces_by_kind` has this rank's pieces, under `WEIGHTS` or `OPTIMIZER`. `make_state` builds the content of
    `state.json` from the keywords `format_version` and `files`.
    """
    scratch = scratch_path(folder)
    # The main rank keeps `atomic_write` open while all ranks write into its scratch folder. Closing the stack renames
    # that folder.
    with ExitStack() as pending_rename:
        with ranks.together():
            if ranks.is_main:
                pending_rename.enter_context(atomic_write(folder))
                scratch.mkdir()
        ranks.wait_for(scratch)

        with ranks.together(), naming_write_errors(folder), watching_writes(scratch):
            indexes = [write_pieces(scratch, kind, pieces, ranks) for kind, pieces in pieces_by_kind.items()]
            rank_index = Index.joined(indexes)
            rank_checksums = {name: digests.of_file(scratch / name) for name in rank_index.ranges}
        gathered = ranks.gather((rank_index, rank_checksums))

        with ranks.together(), naming_write_errors(folder):
            if ranks.is_main:
                whole_index = Index.joined(index for index, _ in gathered)
                (scratch / INDEX).write_text(whole_index.model_dump_json(), encoding="utf-8")

                files: dict[str, str] = {}
                for _, checksums in gathered:
                    files |= checksums
                files[INDEX] = digests.of_file(scratch / INDEX)
                make_state(format_version=Checksums.NEWEST_VERSION, files=files).write_into(scratch)
                pending_rename.close()


def _find_damaged_file(folder: Path, state_type: type[Checksums], kinds: tuple[str, ...], ranks: Ranks) -> Path | None:
    """Returns the first file that does not match its checksum. Each rank checks a share of the files.

    `state_type` is the class of the folder's `state.json`. Only the index and the files whose names begin with one of
    `kinds` are checked. Every rank gets the same path, or None if nothing is damaged.
    """
    state = ranks.on_main(lambda: state_type.read_if_intact(folder))
    if not state:
        return folder / STATE
    ranks.wait_for(folder / STATE)

    names = [name for name in sorted(state.files) if name.startswith((INDEX, *kinds))]
    damaged_paths = []
    with ranks.together():
        for name in names[ranks.index :: ranks.count]:
            path = folder / name
            if not path.is_file() or digests.of_file(path) != state.files[name]:
                damaged_paths.append(path)
    return min((path for rank_paths in ranks.gather(damaged_paths) for path in rank_paths), default=None)
