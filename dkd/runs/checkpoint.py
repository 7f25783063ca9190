"""Checkpoints: whole fp32 tensors by parameter name, so that any layout can resume from any other's.

Batches, the rate and the random states all follow from the seed and the step, so the step stands for them.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import Document, Unreadable, atomic, discard, give_usual_mode
from dkd.reporting.progress import Progress, log

WEIGHTS, OPTIMIZER, STATE = "weights.safetensors", "optimizer.safetensors", "state.json"
Tensors = dict[str, torch.Tensor]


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


class CheckpointInfo(Document):
    NEWEST_VERSION: ClassVar[int] = 2
    """Version 2 has buffers, and a `best_score` by today's measures."""

    standing: TrainState
    optimizer: OptimizerCounters
    files: dict[str, str]
    """The SHA-256 of each tensor file."""
    checksum: str = ""
    """Of the rest of this file, in which a changed digit would still be JSON."""

    def digest(self) -> str:
        return digests.of_values([self.model_dump(exclude={"checksum"}, exclude_defaults=True)])


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def latest(self) -> CheckpointInfo | None:
        """The newest checkpoint that is whole."""
        steps = self.steps()
        for step in reversed(steps):
            if not (damaged := self.damage(step, WEIGHTS, OPTIMIZER)):
                if step != steps[-1]:
                    log.warning(f"Falling back to the checkpoint of step {step:,}.")
                return self._with_a_whole_best(CheckpointInfo.read(self.path(step) / STATE))
            log.warning(f"{damaged} is damaged or missing.")
        if steps:
            raise UserError(f"No checkpoint in {self.folder} is whole. Restore one, or delete them to begin again.")
        return None

    def _with_a_whole_best(self, state: CheckpointInfo) -> CheckpointInfo:
        step, best = state.standing.step, state.standing.best_step
        if best not in (0, step) and self.damage(best, WEIGHTS):
            log.warning(f"The best checkpoint, {self.path(best)}, is gone or damaged.")
            state.standing = TrainState(step=step)
        return state

    def quarantine_after(self, step: int) -> None:
        """A run falls back past these, and will write their steps again."""
        for path in (self.path(later) for later in self.steps() if later > step):
            if (aside := path.with_name(f"damaged-{path.name}")).exists():
                discard(aside)
            log.info(f"{path} is now {path.rename(aside).name}, and can be deleted.")

    def load(self, step: int, name: str) -> Tensors:
        """Copies. A file that stayed mapped could not be deleted on NFS."""
        tensors = load_file(self.path(step) / name)
        for key, mapped in tensors.items():
            tensors[key] = mapped.clone()
            Progress.moved()
        return tensors

    def damage(self, step: int, *names: str) -> Path | None:
        """The first of the state and these tensor files that is not as it was written."""
        if not (state := self._state(step)):
            return self.path(step) / STATE
        paths = (self.path(step) / name for name in names)
        return next((p for p in paths if not p.is_file() or digests.of_file(p) != state.files[p.name]), None)

    def save(
        self, train_state: TrainState, tensors: dict[str, Tensors], counters: OptimizerCounters, keep: int
    ) -> None:
        for leftover in self.folder.glob(".step-*"):  # Of a job that was killed while it saved or deleted.
            shutil.rmtree(leftover, ignore_errors=True)  # As in `discard`.
        with atomic(self.path(train_state.step)) as scratch:
            scratch.mkdir()
            for name, content in tensors.items():
                save_file(content, scratch / name)
            give_usual_mode(scratch)
            files = {name: digests.of_file(scratch / name) for name in tensors}
            version = CheckpointInfo.NEWEST_VERSION
            state = CheckpointInfo(format_version=version, standing=train_state, optimizer=counters, files=files)
            state.checksum = state.digest()
            state.write(scratch / STATE)
        steps = self.steps()
        # Each kept checkpoint's own best stays too, so that a run that falls back to it ends the same.
        best = {state.standing.best_step for state in map(self._state, steps[-keep:]) if state}
        for step in steps[:-keep]:
            if step not in best:
                discard(self.path(step))

    def _state(self, step: int) -> CheckpointInfo | None:
        try:
            state = CheckpointInfo.read(self.path(step) / STATE)
        except (FileNotFoundError, Unreadable):
            return None
        return state if state.checksum == state.digest() else None
