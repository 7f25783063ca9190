"""A method's scores: the mean of its grades, and its corpus-level metrics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, Table
from dkd.sdk.data import Record
from dkd.sdk.method.data import RECORD_KEY
from dkd.sdk.method.hooks import Hooks, Metric
from dkd.sdk.metrics import AnalyzedRun, MetricsSpec, Statistics

_WORST_SHOWN = 20


class MethodMetrics(MetricsSpec):
    """Scores a method's predictions by its `grade` and its `corpus_metrics`."""

    def __init__(self, method: Hooks) -> None:
        self.method = method
        self.recipe = method.recipe

    @property
    def metrics(self) -> dict[str, Metric]:
        """Every score by name, with `method.metric` first. A corpus metric of that name replaces the mean grade."""
        mean_grade = Metric(self._checked_grade, lambda grades: 100 * grades.mean())
        return {self.method.metric: mean_grade, **self.method.corpus_metrics}

    def _checked_grade(self, record: Record, prediction: Any) -> list[float]:
        """Returns the prediction's grade as a row of statistics with one value, and refuses one outside 0 to 1."""
        grade = self.method.grade(record, prediction)
        if not 0 <= grade <= 1:
            raise UserError(
                f"`grade` gave {grade:g}. It must give 0 to 1, where higher is better. For a loss or a perplexity, "
                "use `corpus_metrics`."
            )
        return [grade]

    def higher_is_better(self) -> Mapping[str, bool]:
        return {name: metric.higher_is_better for name, metric in self.metrics.items()}

    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        method_records = [record[RECORD_KEY] for record in records]
        data_digest = digests.of_values(method_records)
        self.check(records)

        statistics = {}
        for name, metric in self.metrics.items():
            rows = []
            for record, prediction in zip(method_records, predictions, strict=True):
                rows.append(metric.statistics(record, prediction))
            statistics[name] = Statistics(np.array(rows, float), metric.reduce, data_digest)
        return statistics

    def teacher_references(self, records: Sequence[Record], teacher_predictions: Sequence[Any]) -> list[Record] | None:
        references = []
        for record, prediction in zip(records, teacher_predictions, strict=True):
            answered_record = self.method.with_answer(record[RECORD_KEY], prediction)
            if answered_record is None:
                return None
            references.append(record | {RECORD_KEY: answered_record})
        return references

    def check(self, records: Iterable[Record] | None = None) -> None:
        """Refuses a record that has no answer, from its file or from the teacher."""
        for record in records or ():
            if self.method.with_answer(record[RECORD_KEY], None) is not None:
                raise UserError(
                    f"A scored record has no answer: {record[RECORD_KEY]}. Give one to every row of its split, or to "
                    "none. With none, the teacher's predictions stand in, and `dkd cache RECIPE` adds those."
                )

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        return super().show(record[RECORD_KEY], prediction)

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        """Yields a table of the first run's worst predictions, beside the other runs' predictions."""
        if self.method.metric in self.method.corpus_metrics:
            return  # A score of the whole corpus does not rank single predictions.

        first_run = runs[0]
        statistics = self.statistics(first_run.records, first_run.predictions)
        grades = statistics[self.method.metric].rows[:, 0]  # An example's only statistic is its grade.
        worst_indices = np.argsort(grades, kind="stable")[:_WORST_SHOWN].tolist()

        rows: list[list[Cell]] = []
        for index in worst_indices:
            record = str(first_run.records[index][RECORD_KEY])
            predictions = [str(run.predictions[index]) for run in runs]
            rows.append([index + 1, record, *predictions])
        table = Table(["row", "record", *(run.name for run in runs)], rows)
        caption = f"They are ranked by the grades of {first_run.name}."
        yield ReportSection("worst", "The worst predictions", caption, table=table)
