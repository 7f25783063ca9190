"""Scores a student on a split. Ranks predict with whole weights of their own, so none waits inside a search."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dkd.config.recipe import flatten
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import PREDICTIONS, RunFolder
from dkd.task import Predictor, Record, Scores, StudentModel, Task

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


def evaluate(task: Task[Any], predictor: Predictor, split: str, records: Records, ranks: Ranks) -> Evaluation:
    size, total = task.student_spec.eval_batch_size, len(records)
    mine: list[list[tuple[Record, Any]]] = []
    counts: Counter[str] = Counter()
    with ranks.together(), Progress(split, "records", total) as progress:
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


def validate(task: Task[Any], student: StudentModel, records: Records, ranks: Ranks) -> tuple[Evaluation, float]:
    """Of a student on the CPU, with the score that picks the best checkpoint."""
    evaluation = evaluate(task, student.to(ranks.device).predictor(), task.data_spec.splits.validation, records, ranks)
    student.cpu()
    if not math.isfinite(score := flatten(evaluation.scores)[task.metrics_spec.chosen]):
        raise Failure(f"The validation {task.metrics_spec.chosen} is {score}, so no checkpoint can be chosen by it.")
    return evaluation, score


def _without_arrays(record: Record) -> Record:
    return {key: value for key, value in record.items() if not isinstance(value, np.ndarray)}


def evaluate_export(
    task: Task[Any], model: Path, splits: dict[str, Records], out: RunFolder, ranks: Ranks
) -> dict[str, Any]:
    """Score the export as its users will load it, and write its predictions and their references."""
    with ranks.together():
        predictor = task.student_spec.load_export(model, ranks.device)
    done = {split: evaluate(task, predictor, split, records, ranks) for split, records in splits.items()}
    with ranks.together():
        if ranks.is_main:
            for split, evaluation in done.items():
                task.metrics_spec.write_predictions(out.path / PREDICTIONS, split, evaluation.predictions)
                out.write_references(split, evaluation.records)
    scores = {split: evaluation.scores for split, evaluation in done.items()}
    return {"scores": scores, "samples": next(iter(done.values())).samples}
