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
from dkd.io.storage import write_text_atomically
from dkd.io.tables import read_json
from dkd.reporting.sections import ReportSection
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets

Scores = dict[str, Any]
"""A split's scores by name, as `results.json` holds them. They may be nested."""


@dataclass(frozen=True)
class Statistics:
    """A score in a form that a bootstrap can resample."""

    rows: np.ndarray
    """An array of [units, values]. A unit is what the bootstrap draws as a whole, such as a sentence or an image."""
    reduce: Callable[[np.ndarray], float]
    """A function that returns the score of any selection of the rows."""
    data: str
    """A digest of what was scored, so that runs on different data are not compared."""
    is_average: bool = False
    """Whether the score is an average of other scores, which not every run needs to have."""
    teacher: Source | None = None
    """The teacher that the score is measured against, if any. Runs with different teachers are not compared by it."""

    @property
    def value(self) -> float:
        """The score of all the rows."""
        return float(self.reduce(self.rows))


@dataclass(frozen=True)
class TableScore:
    """A score in the table that ends a run."""

    statistics: Statistics
    higher_is_better: bool = True
    correct: int | None = None
    """The number of right answers, if the score is their percentage. A small split then shows as "2 of 3".

    It need not be given if the statistics are a single 0 or 1 for each example.
    """
    examples: int | None = None
    """The number of examples that it covers, if those are not all of `count_examples`.

    That is so where only some have gold answers, or where each is asked in several languages.
    """


@dataclass(frozen=True)
class Disagreement:
    """An example for which the student and the teacher give different outputs, as the report shows it."""

    size: float
    """How far apart the two are, such as the gap between their scores on this example. The largest are shown."""
    texts: dict[str, str]
    """The input, any right answer and both outputs, each under its label."""


class Significance(NamedTuple):
    """The 95% interval and the p-value of a difference between two scores."""

    low: float
    high: float
    p: float
    sacrebleu_p: float | None = None
    """The p-value that `sacrebleu --paired-bs` prints for BLEU. It can be below 0.05 while the interval includes 0."""


@dataclass(frozen=True)
class AnalyzedRun:
    """A finished run's predictions for one split, as `dkd analyze` gives them to `MetricsSpec.report`."""

    name: str
    model: Path
    """The folder of the run's export."""
    records: Sequence[Record]
    predictions: Sequence[Any]
    inputs: Callable[[], tuple[list[Record], Assets | None]]
    """A function that reads the first records with their arrays, and the cache's assets if the cache is still there."""


class MetricsSpec(ABC):
    """Scores a student's predictions. A task must give `recipe`, `higher_is_better` and `statistics`.

    The records that these methods get have no arrays.
    """

    recipe: Recipe
    test_name: str = "a paired bootstrap over examples, with Student's t"
    """The name that `dkd compare` prints for the test in `significance`."""

    @abstractmethod
    def higher_is_better(self) -> Mapping[str, bool]:
        """Returns the direction of each score that may pick a checkpoint or rank a sweep, by its dotted name.

        The first score is the default.
        """

    @abstractmethod
    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        """Returns the scores that `dkd compare` tests, by name."""

    def score(self, records: Sequence[Record], predictions: Sequence[Any]) -> Scores:
        """Returns the scores that validation logs and `results.json` holds."""
        return {name: statistics.value for name, statistics in self.statistics(records, predictions).items()}

    @property
    def chosen(self) -> str:
        """The name of the score that picks the best checkpoint."""
        return self.recipe.train.metric or next(iter(self.higher_is_better()))

    def sign(self, name: str | None = None) -> int:
        """Returns 1 if a higher score is better, and -1 otherwise. The default is the `chosen` score."""
        return 1 if self.higher_is_better()[name or self.chosen] else -1

    def table_scores(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, TableScore]:
        """Returns the few scores of the table that ends a run, under the names that it prints, such as "BLEU".

        The summary line uses the first one that the teacher has too. The teacher's row leaves out those that are
        measured against a `Statistics.teacher`. By default they are all the `statistics`, with the `chosen` one first.
        """
        statistics = self.statistics(records, predictions)
        directions = self.higher_is_better()
        names = sorted(statistics, key=lambda name: name != self.chosen)
        # A score that has no direction of its own, such as one language's, is taken to have the chosen score's.
        return {name: TableScore(statistics[name], directions.get(name, self.sign() > 0)) for name in names}

    def count_examples(self, records: Sequence[Record]) -> int:
        """Returns the number of examples in these records. Override it if a record may hold several."""
        return len(records)

    def teacher_references(self, records: Sequence[Record], teacher_predictions: Sequence[Any]) -> list[Record] | None:
        """Returns copies of records that have no gold answers, with the teacher's predictions as their answers.

        It returns None for records that have gold answers, as it does by default.
        """
        return None

    def depends_on(self, name: str) -> list[str]:
        """Returns the recipe keys that decide what a score is measured against, such as the teacher's name.

        A sweep over one of those keys cannot be ranked by the score.
        """
        return []

    def check(self, records: Iterable[Record] | None = None) -> None:
        """Refuses, before training, validation records that could not be scored on this machine.

        It is also called before there is a cache, with no records, and then goes by the recipe and the corpus.
        """

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Any]) -> None:
        """Writes a split's predictions into the folder."""
        text = json.dumps(list(predictions), ensure_ascii=False, indent=0)
        write_text_atomically(folder / f"{split}.json", text + "\n")

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Any]:
        """Reads what `write_predictions` wrote. `find` turns the name of one of its files into that file's path."""
        path = find(f"{split}.json")
        predictions = read_json(path)
        if not isinstance(predictions, list) or len(predictions) != len(records):
            raise UserError(f"{path} should be a list of {len(records):,} predictions, in the order of {split}.")
        return predictions

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        """Returns one prediction beside its input and the right answer, as labelled texts for a person to read."""
        texts = {key: str(value) for key, value in record.items()}
        texts["student"] = str(prediction)
        return texts

    def disagreements(
        self, records: Sequence[Record], predictions: Sequence[Any], teacher_predictions: Sequence[Any]
    ) -> Sequence[Disagreement] | None:
        """Returns the examples on which the student and the teacher differ. Override it if a record may hold several.

        By default it returns None, and the report then goes by `show` and `table_scores` of each record alone.
        """
        return None

    def significance(self, difference: float, resampled: np.ndarray, units: int) -> Significance:
        """Tests a difference between two scores by Student's t.

        `resampled` has the difference in each paired bootstrap sample of the `units`. Only its standard deviation is
        used, since the bootstrap's own percentiles are too narrow when there are few units.
        """
        from scipy import stats  # It is slow to import, and needed only here.

        if units < 2:
            return Significance(low=-100, high=100, p=1)  # One unit shows nothing, so this spans any percentage.

        # The bootstrap's variance is too small by the factor (units − 1) / units, which this undoes.
        standard_error = np.nanstd(resampled) * np.sqrt(units / (units - 1))
        distribution = stats.t(units - 1)
        margin = float(distribution.isf(0.025) * standard_error)  # A 95% interval leaves 2.5% in each tail.

        p = 2 * distribution.sf(abs(difference) / max(standard_error, 1e-9))
        # So few units cannot give a lower p than the sign test does when all of them agree.
        lowest_p = 0.5 ** (units - 1)
        return Significance(difference - margin, difference + margin, float(max(p, lowest_p)))

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        """Yields the task's own sections of `dkd analyze`'s report. The first run is this recipe's."""
        return iter(())
