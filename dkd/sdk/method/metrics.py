"""A method's scores: the mean of its grades, and its corpus-level metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, Table
from dkd.sdk.data import Record
from dkd.sdk.method.data import OWN
from dkd.sdk.method.hooks import Hooks, Metric
from dkd.sdk.metrics import AnalyzedRun, MetricsSpec, Statistics

_WORST_SHOWN = 20


class MethodMetrics(MetricsSpec):
    def __init__(self, method: Hooks) -> None:
        self.method, self.recipe = method, method.recipe

    @property
    def metrics(self) -> dict[str, Metric]:
        graded = Metric(self._grade, lambda grades: 100 * grades.mean())
        return {self.method.metric: graded} | dict(self.method.corpus_metrics)

    def _grade(self, record: Record, prediction: Any) -> list[float]:
        if not 0 <= (grade := self.method.grade(record, prediction)) <= 1:
            raise UserError(
                f"`grade` gave {grade:g}. It must give 0 to 1, where higher is better. For a loss or a perplexity, "
                "use `corpus_metrics`."
            )
        return [grade]

    def higher_is_better(self) -> Mapping[str, bool]:
        return {name: metric.higher_is_better for name, metric in self.metrics.items()}

    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        own = [record[OWN] for record in records]
        pairs, data = list(zip(own, predictions, strict=True)), digests.of_values(own)
        return {
            name: Statistics(np.array([metric.statistics(*pair) for pair in pairs], float), metric.reduce, data)
            for name, metric in self.metrics.items()
        }

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        return super().show(record[OWN], prediction)

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        if self.method.metric in self.method.corpus_metrics:  # Such a score does not rank single predictions.
            return
        records = runs[0].records
        grades = self.statistics(records, runs[0].predictions)[self.method.metric].rows[:, 0]
        rows: list[list[Cell]] = [
            [place + 1, str(records[place][OWN]), *(str(run.predictions[place]) for run in runs)]
            for place in np.argsort(grades, kind="stable")[:_WORST_SHOWN].tolist()
        ]
        table = Table(["row", "record", *(run.name for run in runs)], rows)
        yield ReportSection("worst", "The worst predictions", f"By the grades of {runs[0].name}.", table=table)
