"""Scores a student on a split, whose records the ranks divide."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from dkd.config.recipe import flatten
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import PREDICTIONS, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.metrics import Scores
from dkd.sdk.nn.precision import DTYPES, Precision
from dkd.sdk.student import Predictor, StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import room_for_weights
from dkd.weights import on_demand, placement
from dkd.weights.on_demand import Fetch

SAMPLES = 5


class Records(Protocol):
    def __len__(self) -> int: ...

    def chunks(self, size: int, first: int, every: int) -> Iterator[list[Record]]: ...


@dataclass(frozen=True)
class Evaluation:
    records: list[Record]
    predictions: list[Any]
    scores: Scores
    samples: list[dict[str, str]]


def evaluate(
    task: Task[Any], predicting: AbstractContextManager[Predictor], split: str, records: Records, ranks: Ranks
) -> Evaluation:
    """Every rank has left `predicting` before they compare their results."""
    size, total = task.student_spec.eval_batch_size, len(records)
    mine: list[list[tuple[Record, Any]]] = []
    counts: Counter[str] = Counter()
    with ranks.together(), predicting as predictor, Progress(split, "records", total) as progress:
        for chunk in records.chunks(size, ranks.index, ranks.count):
            mine.append(list(zip(map(_without_arrays, chunk), predictor.predict(chunk, counts), strict=True)))
            progress.advance(min(size * ranks.count, total - progress.done))
    chunks = chain.from_iterable(zip_longest(*ranks.gather(mine), fillvalue=[]))
    texts, predictions = zip(*chain.from_iterable(chunks), strict=True)
    for what, number in sum(ranks.gather(counts), Counter[str]()).items():
        log.info(f"{split}: {what}: {number:,}")
    return Evaluation(
        list(texts),
        list(predictions),
        ranks.on_main(lambda: task.metrics_spec.score(texts, predictions)),
        [task.metrics_spec.show(*pair) for pair in zip(texts[:SAMPLES], predictions, strict=False)],
    )


def validation_dtype(student: StudentModel, precision: Precision, device: torch.device) -> torch.dtype:
    """Returns the type of the weights that a run validates with."""
    if device.type != "cpu" and student.predicts_with_16_bit_weights:
        return DTYPES[precision]
    return torch.float32


def validate(
    task: Task[Any],
    student: StudentModel,
    weights: AbstractContextManager[Fetch],
    room: float,
    records: Records,
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
) -> tuple[Evaluation, float]:
    """Scores a hollow student on the validation set. Returns the score that picks the best checkpoint too.

    The student holds at most `room` bytes of the `weights` at a time. Their floats are of this `dtype`.
    """

    @contextmanager
    def predicting() -> Iterator[Predictor]:
        with weights as fetch, on_demand.lent(student, fetch, ranks.device, room, dtype):
            yield student.predictor()

    evaluation = evaluate(task, predicting(), task.data_spec.splits.validation, records, ranks)
    if not math.isfinite(score := flatten(evaluation.scores)[task.metrics_spec.chosen]):
        raise Failure(f"The validation {task.metrics_spec.chosen} is {score}, so no checkpoint can be chosen by it.")
    return evaluation, score


def _without_arrays(record: Record) -> Record:
    return {key: value for key, value in record.items() if not isinstance(value, np.ndarray)}


def evaluate_export(
    task: Task[Any], model: Path, splits: dict[str, Records], out: RunFolder, ranks: Ranks
) -> dict[str, Any]:
    """Score the export as its users will load it, and write its predictions and their references."""
    train = task.recipe.train
    room = room_for_weights(train, ranks.device)
    # An export in 16 bits may be loaded in 32.
    may_stream = train.zero_stage == 3 or train.max_gathered is not None
    is_large = may_stream and 2 * sum(path.stat().st_size for path in model.rglob("*") if path.is_file()) > room
    with ranks.together(), placement.streaming(room) if is_large else nullcontext():
        predictor = task.student_spec.load_export(model, ranks.device)
    done = {split: evaluate(task, nullcontext(predictor), split, records, ranks) for split, records in splits.items()}
    with ranks.together():
        if ranks.is_main:
            for split, evaluation in done.items():
                task.metrics_spec.write_predictions(out.path / PREDICTIONS, split, evaluation.predictions)
                out.write_references(split, evaluation.records)
    scores = {split: evaluation.scores for split, evaluation in done.items()}
    return {"scores": scores, "samples": next(iter(done.values())).samples}
