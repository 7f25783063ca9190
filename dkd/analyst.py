"""What a task gives `dkd compare` and `dkd analyze`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL.Image import Image
from scipy import stats

from dkd.tables import Table
from dkd.task import Assets, Record


@dataclass(frozen=True)
class Measure:
    """A score, in a form that can be resampled."""

    tallies: np.ndarray
    """units × counts. A unit is what is drawn as a whole, such as a sentence or an image."""
    score: Callable[[np.ndarray], float]
    """From the sum of any units' tallies."""
    data: str
    """A digest of what was scored."""
    is_average: bool = False
    """Of other measures, which not every run need have."""

    @property
    def value(self) -> float:
        return self.score(self.tallies.sum(axis=0))


class Verdict(NamedTuple):
    """On a difference: its 95% interval, and its p-value."""

    low: float
    high: float
    p: float
    sacrebleu_p: float | None = None
    """For BLEU: what `sacrebleu --paired-bs` prints. It can be below 0.05 while the interval includes 0."""


@dataclass(frozen=True)
class Subject:
    """A finished run on one split."""

    name: str
    model: Path
    records: Sequence[Record]
    """Without their arrays."""
    predictions: Sequence[Any]
    inputs: Callable[[], tuple[list[Record], Assets | None]]
    """Reads the first records with their arrays. The assets are there if the run's cache is."""


@dataclass(frozen=True)
class Finding:
    """A section of a report."""

    name: str
    """Of its files."""
    title: str
    text: str
    figure: Figure | None = None
    table: Table | None = None
    pictures: Sequence[Sequence[tuple[Image, str]]] = field(default_factory=list)
    """Rows of pictures, each with its caption."""


class Analyst(ABC):
    method: str
    """Names the paired test, under a table."""

    @abstractmethod
    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Any]:
        """The inverse of `Task.write_predictions`. `find` takes the name that a file has there."""

    @abstractmethod
    def measures(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Measure]:
        """The columns of a table."""

    def verdict(self, difference: float, resampled: np.ndarray, units: int) -> Verdict:
        """From the difference in each paired bootstrap sample of the units, by Student's t.

        With few units, the bootstrap's own percentiles are too narrow. No p is below the sign test's least.
        """
        if units < 2:
            return Verdict(-100, 100, 1)
        error, t = resampled.std() * np.sqrt(units / (units - 1)), stats.t(units - 1)
        p = 2 * t.sf(abs(difference) / max(error, 1e-9))
        margin = float(t.isf(0.025) * error)
        return Verdict(difference - margin, difference + margin, float(max(p, 0.5 ** (units - 1))))

    @abstractmethod
    def findings(self, subjects: Sequence[Subject], device: torch.device) -> Iterator[Finding]:
        """About the first subject, which is this recipe's run, beside any others."""
