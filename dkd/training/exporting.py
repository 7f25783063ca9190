"""Writes a checkpoint's weights as the run's export, without holding them in memory."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.storage import naming
from dkd.reporting.progress import log
from dkd.runs.checkpoint import FROZEN, WEIGHTS, TrainState
from dkd.runs.folder import RunFolder
from dkd.runs.model_folder import ModelFolder
from dkd.runs.shards import StoredTensors
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import load_buffers, shapes_of
from dkd.weights import on_demand

_ALIGNMENT = 64


def export(task: Task[Any], student: StudentModel, run: RunFolder, state: TrainState, ranks: Ranks) -> int:
    """Of a hollow student. Returns the step that is in `model/`."""
    train, model, sign = task.recipe.train, ModelFolder(run.path), task.metrics_spec.sign()
    # A run that was cut short may never have validated.
    step, score = (
        (state.best_step, state.best_score) if train.export == "best" and state.best_step else (state.step, None)
    )
    earlier = ranks.on_main(model.exported) if train.export == "best" else None
    if ranks.on_main(model.is_damaged):
        log.warning(f"A file of {model.path} is missing or cut short, so the student is exported again.")
    elif earlier and earlier.score is not None and (score is None or sign * earlier.score > sign * score):
        if earlier.precision != train.export_precision:
            raise UserError(
                f"{model.path} is better than any checkpoint that is left, and is in {earlier.precision}. Set "
                f"train.export_precision={earlier.precision} to keep it, or train.export=last to replace it."
            )
        log.info(f"No checkpoint is as good as the export of step {earlier.step:,}, so that stays.")
        return earlier.step
    if damaged := run.checkpoints.damage(step, ranks, WEIGHTS):
        raise UserError(f"{damaged} is damaged or missing. Restore it, or run the command again to do without it.")
    if ranks.on_main((run.checkpoints.folder / FROZEN).exists):
        run.checkpoints.refuse_damaged_frozen_weights(ranks)
    with ranks.together():
        if ranks.is_main:
            stored = run.checkpoints.tensors(step)
            stored.refuse_other_shapes(shapes_of(student))
            load_buffers(student, stored)
            with (
                _mapped(stored, list(shapes_of(student)), DTYPES[train.export_precision], run.path) as weights,
                on_demand.lent(student, weights.__getitem__, torch.device("cpu"), math.inf),
            ):
                model.replace(student, step, score, train.export_precision)
    return step


@contextmanager
def _mapped(
    stored: StoredTensors, names: list[str], dtype: torch.dtype, folder: Path
) -> Iterator[dict[str, torch.Tensor]]:
    """Joins each weight's pieces in a temporary file, and maps that.

    So a student's `export` sees ordinary tensors, whose pages the kernel reads and drops as they are written out.
    """
    places = {}
    with TemporaryFile(dir=folder) as file:
        with naming(folder):
            for name in names:
                weight = _converted(stored.whole(name), dtype, name)
                places[name] = file.tell(), weight.numel(), weight.dtype, weight.shape
                file.write(weight.view(-1).view(torch.uint8).numpy().data)
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
        yield {
            name: torch.frombuffer(mapping, dtype=kind, count=count or 1, offset=offset)[:count].view(shape)
            for name, (offset, count, kind, shape) in places.items()
        }


def _converted(weight: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    converted = weight.to(dtype) if weight.is_floating_point() else weight
    if dtype == torch.float16 and (converted.isinf() != weight.isinf()).any():
        raise UserError(f"The weights {name} are too large for fp16. Set train.export_precision=bf16.")
    return converted
