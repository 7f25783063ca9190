"""A task's metrics: statistics for each example, how they reduce to a score, and whether higher is better."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.config.recipe import Recipe
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.io.rows import read_json
from dkd.io.storage import write_text
from dkd.reporting.sections import ReportSection
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets

Scores = dict[str, Any]


@dataclass(frozen=True)
class Statistics:
    """A score in a form that a bootstrap can resample."""

    rows: np.ndarray
    """units × values. A unit is what is drawn as a whole, such as a sentence or an image."""
    reduce: Callable[[np.ndarray], float]
    """The score of any of the rows."""
    data: str
    """A digest of what was scored, so that runs on different data are not compared."""
    is_average: bool = False
    """Of other scores, which not every run need have."""
    teacher: Source | None = None
    """For a score against a teacher. Runs with different teachers are not compared by it."""

    @property
    def value(self) -> float:
        return float(self.reduce(self.rows))


class Significance(NamedTuple):
    """Of a difference: its 95% interval, and its p-value."""

    low: float
    high: float
    p: float
    sacrebleu_p: float | None = None
    """For BLEU: what `sacrebleu --paired-bs` prints. It can be below 0.05 while the interval includes 0."""


@dataclass(frozen=True)
class AnalyzedRun:
    """A finished run on one split."""

    name: str
    model: Path
    records: Sequence[Record]
    predictions: Sequence[Any]
    inputs: Callable[[], tuple[list[Record], Assets | None]]
    """Reads the first records with their arrays. The assets are there if the run's cache is."""


class MetricsSpec(ABC):
    """Here, records come without their arrays."""

    recipe: Recipe
    test_name: str = "a paired bootstrap over examples, with Student's t"

    @abstractmethod
    def higher_is_better(self) -> Mapping[str, bool]:
        """For each score that may pick a checkpoint or rank a sweep, by its dotted name. The first is the default."""

    @abstractmethod
    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        """The scores that `dkd compare` tests."""

    def score(self, records: Sequence[Record], predictions: Sequence[Any]) -> Scores:
        """What validation logs, and `results.json` holds."""
        return {name: statistics.value for name, statistics in self.statistics(records, predictions).items()}

    @property
    def chosen(self) -> str:
        """The score that picks the best checkpoint."""
        return self.recipe.train.metric or next(iter(self.higher_is_better()))

    def sign(self, name: str | None = None) -> int:
        """Times this, a higher score is better. The default is the `chosen` score."""
        return 1 if self.higher_is_better()[name or self.chosen] else -1

    def depends_on(self, name: str) -> list[str]:
        """The recipe keys that say what this score is measured against. A sweep over one cannot be ranked by it."""
        return []

    def check(self, records: Iterable[Record] | None = None) -> None:
        """Refuse if the validation `records` could not be scored here. Without them, go by the recipe and corpus."""

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Any]) -> None:
        write_text(folder / f"{split}.json", json.dumps(list(predictions), ensure_ascii=False, indent=0) + "\n")

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Any]:
        """The inverse of `write_predictions`. `find` takes the name that a file has there."""
        predictions = read_json(path := find(f"{split}.json"))
        if not isinstance(predictions, list) or len(predictions) != len(records):
            raise UserError(f"{path} should be a list of {len(records):,} predictions, in the order of {split}.")
        return predictions

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        """One prediction beside its input and the right answer, for a person to read."""
        return {key: str(value) for key, value in record.items()} | {"student": str(prediction)}

    def significance(self, difference: float, resampled: np.ndarray, units: int) -> Significance:
        """From the difference in each paired bootstrap sample of the units, by Student's t.

        With few units, the bootstrap's own percentiles are too narrow. No p is below the sign test's least.
        """
        from scipy import stats  # Slow to import, and needed only here.

        if units < 2:
            return Significance(-100, 100, 1)
        error, t = np.nanstd(resampled) * np.sqrt(units / (units - 1)), stats.t(units - 1)
        p = 2 * t.sf(abs(difference) / max(error, 1e-9))
        margin = float(t.isf(0.025) * error)
        return Significance(difference - margin, difference + margin, float(max(p, 0.5 ** (units - 1))))

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        """For `dkd analyze`: about the first run, which is this recipe's, beside any others."""
        return iter(())
