"""Brings a run of an earlier release up to date as it is opened, so that other modules know only today's format.

Version 1, which dkd 0.1 wrote, differs from today's in these ways:

- The run has no `export.json`, which says which step is in `model/`.
- Its batches include the training examples that overlap a scored split.
- Each checkpoint holds the frozen weights too, where today `checkpoints/frozen/` holds them once.
- A checkpoint's best score was computed by measures that have since been corrected.

Under dkd 0.2, the batches of a `Method` still included those overlapping examples.

An upgrade only adds files, and corrects the score in `export.json`. It never rewrites or deletes a checkpoint.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.io.storage import JsonDocument
from dkd.runs.checkpoint import CheckpointInfo, Checkpoints, TrainState
from dkd.runs.metrics_file import VALIDATION_PREFIX, read_metrics
from dkd.runs.model_folder import ExportRecord, ModelFolder
from dkd.runs.shards import Pieces, StoredTensors
from dkd.sdk.method.data import MethodData
from dkd.sdk.task import Task


def trains_on_overlap(identity: JsonDocument, earlier_task: Task[Any] | None) -> bool:
    """Returns whether the run began before dkd left out overlap with scored splits. Such a run keeps its batches.

    `earlier_task` is the run's task if an earlier release began the run, and otherwise None.
    """
    if identity.format_version == 1:
        return True
    return earlier_task is not None and isinstance(earlier_task.data_spec, MethodData)


def includes_frozen_weights(checkpoint: CheckpointInfo) -> bool:
    """Returns whether the checkpoint holds the frozen weights itself, and so does not need `checkpoints/frozen/`."""
    return checkpoint.format_version == 1


def add_export_record(run: Path, results: dict[str, Any], metric: str) -> None:
    """Writes `export.json` for a finished run that has none, from its `results` and its validation `metric`."""
    model = ModelFolder(run)
    if not model.path.is_dir() or model.exported():
        return

    best_step = results["best_step"]
    best_rows = (row for row, _ in read_metrics(run) if row["step"] == best_step)
    score = next(best_rows, {}).get(VALIDATION_PREFIX + metric)
    model.record(ExportRecord(step=best_step, score=score))


def upgrade_checkpoint(
    checkpoint: CheckpointInfo,
    checkpoints: Checkpoints,
    ranks: Ranks,
    *,
    score_weights: Callable[[StoredTensors], float],
    frozen_weights: Callable[[StoredTensors], Pieces] | None,
) -> None:
    """Readies a checkpoint of an earlier release to be resumed from, and does nothing to one of today's.

    Every rank calls it. It may change `checkpoint.standing` in place.

    Args:
        checkpoint: The checkpoint that the run resumes from.
        checkpoints: All of the run's checkpoints.
        ranks: The job's ranks.
        score_weights: Returns the validation score of a checkpoint's weights. Every rank calls it.
        frozen_weights: Returns this rank's share of a checkpoint's frozen weights. None if no weight is frozen.
    """
    if checkpoint.format_version > 1:
        return

    train_state = checkpoint.standing
    # The stored score came from measures that have since been corrected, so the best step is scored again.
    if train_state.best_step:
        train_state.best_score = score_weights(checkpoints.tensors(train_state.best_step))
        model = ModelFolder(checkpoints.folder.parent)
        ranks.on_main(lambda: _correct_export_score(model, train_state))

    # Later checkpoints leave out the frozen weights, so they are copied to `checkpoints/frozen/` now.
    if frozen_weights:
        with ranks.together():
            pieces = frozen_weights(checkpoints.tensors(train_state.step))
        checkpoints.save_frozen(pieces, ranks)
        del pieces
        release_memory()


def _correct_export_score(model: ModelFolder, train_state: TrainState) -> None:
    """Puts the recomputed best score in `export.json`, if the best step is the one that was exported."""
    exported = model.exported()
    if exported and exported.step == train_state.best_step:
        model.record(exported.model_copy(update={"score": train_state.best_score}))
