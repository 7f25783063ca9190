"""Writes a checkpoint's weights as the run's export, without holding them in memory."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import torch

from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.storage import naming_write_errors
from dkd.reporting.progress import log
from dkd.runs.checkpoint import FROZEN, WEIGHTS, TrainState
from dkd.runs.folder import RunFolder
from dkd.runs.model_folder import ExportRecord, ModelFolder
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import load_buffers, parameter_shapes
from dkd.training.evaluation import as_stored
from dkd.weights import on_demand
from dkd.weights.on_demand import WeightLoader

_ALIGNMENT_BYTES = 64


def export_student(task: Task[Any], student: StudentModel, run: RunFolder, state: TrainState, ranks: Ranks) -> int:
    """Exports the best or the last checkpoint through a weightless student, and returns the step now in `model/`.

    An earlier export stays if it is better than the best checkpoint that is left. Every rank must call it.
    """
    train = task.recipe.train
    model = ModelFolder(run.path)
    # A run that was cut short may never have validated.
    exports_best = train.export == "best" and state.best_step > 0
    step = state.best_step if exports_best else state.step
    score = state.best_score if exports_best else None

    # This is the record of the export that is already in the folder. With train.export=last it is always replaced.
    earlier_export = ranks.on_main(model.exported) if train.export == "best" else None
    if ranks.on_main(model.is_damaged):
        log.warning(f"A file of {model.path} is missing or cut short, so the student is exported again.")
    elif earlier_export and _is_better(earlier_export, score, task.metrics_spec.sign()):
        if earlier_export.precision != train.export_precision:
            raise UserError(
                f"{model.path} is better than any checkpoint that is left, and is in {earlier_export.precision}. Set "
                f"train.export_precision={earlier_export.precision} to keep it, or train.export=last to replace it."
            )
        log.info(f"No checkpoint is as good as the export of step {earlier_export.step:,}, so that stays.")
        return earlier_export.step

    _refuse_damaged_weights(run, step, ranks)
    with ranks.together():
        if ranks.is_main:
            checkpoint = run.checkpoints.tensors(step)
            shapes = parameter_shapes(student)
            checkpoint.refuse_other_shapes(shapes)
            load_buffers(student, checkpoint)
            stored_weights = as_stored(student, checkpoint.whole)
            with (
                _memory_mapped(stored_weights, list(shapes), DTYPES[train.export_precision], run.path) as load_weight,
                on_demand.materialized(student, load_weight, torch.device("cpu"), memory_budget=math.inf),
            ):
                model.replace(student, step, score, train.export_precision)
    return step


def _is_better(export: ExportRecord, score: float | None, sign: int) -> bool:
    """Returns whether the export's score beats a checkpoint's `score`. `sign` is -1 where lower is better.

    A score is None for weights that no validation chose, and any real score beats that.
    """
    if export.score is None:
        return False
    return score is None or sign * export.score > sign * score


def _refuse_damaged_weights(run: RunFolder, step: int, ranks: Ranks) -> None:
    damaged_file = run.checkpoints.find_damaged_file(step, ranks, WEIGHTS)
    if damaged_file:
        raise UserError(f"{damaged_file} is damaged or missing. Restore it, or run the command again to do without it.")
    if ranks.on_main((run.checkpoints.folder / FROZEN).exists):
        run.checkpoints.refuse_damaged_frozen_weights(ranks)


class _TensorInFile(NamedTuple):
    """Says where a tensor lies in the temporary file. `offset` is in bytes."""

    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def view_in(self, mapping: mmap.mmap) -> torch.Tensor:
        size = self.shape.numel()
        # `frombuffer` refuses a count of 0. Padding follows every tensor, so there is always one element to take.
        values = torch.frombuffer(mapping, dtype=self.dtype, count=max(size, 1), offset=self.offset)
        return values[:size].view(self.shape)


@contextmanager
def _memory_mapped(
    load_weight: WeightLoader, names: list[str], dtype: torch.dtype, folder: Path
) -> Iterator[WeightLoader]:
    """Joins each weight's pieces in a temporary file in `folder`, and gives a loader of views into that file.

    So a student's `export` sees ordinary tensors, whose pages the kernel reads and drops as they are written out.
    """
    locations = {}
    with TemporaryFile(dir=folder) as file:
        with naming_write_errors(folder):
            for name in names:
                weight = _cast_for_export(load_weight(name), dtype, name)
                locations[name] = _TensorInFile(file.tell(), weight.dtype, weight.shape)
                file.write(weight.view(-1).view(torch.uint8).numpy().data)
                # At least one byte of padding follows, up to the next aligned offset.
                file.write(bytes(_ALIGNMENT_BYTES - file.tell() % _ALIGNMENT_BYTES))
            file.flush()

        mapping = mmap.mmap(file.fileno(), 0)
        yield lambda name: locations[name].view_in(mapping)


def _cast_for_export(weight: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Casts a floating-point weight to `dtype`, and refuses one that overflows fp16. `name` is for the error."""
    cast_weight = on_demand.cast_if_float(weight, dtype)
    if dtype == torch.float16 and (cast_weight.isinf() != weight.isinf()).any():
        raise UserError(f"The weights {name} are too large for fp16. Set train.export_precision=bf16.")
    return cast_weight
