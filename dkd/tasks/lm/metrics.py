"""Scores a student by its perplexity, and by how near it is to its teacher. Each score is a mean over the labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import AnalyzedRun, MetricsSpec, Record, ReportSection, Source, Statistics, Table, UserError, digest
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.target_column import TEACHER_DIGEST_KEY

_WORST_EXAMPLES_SHOWN = 20
_CHARACTERS_SHOWN = 400


def _mean_per_token(rows: np.ndarray) -> float:
    """Returns the mean over all tokens. `rows` is [examples, 2]: a sum over an example's tokens, and their number."""
    sums, token_counts = rows.T
    return sums.sum() / max(1, token_counts.sum())


class _Score(NamedTuple):
    sum_key: str
    """The key under which a prediction has the sum that the score is made from."""
    reduce: Callable[[np.ndarray], float]


_SCORES = {
    "perplexity": _Score("nll", lambda rows: np.exp(_mean_per_token(rows))),
    "kl": _Score("kl", _mean_per_token),
    "agreement": _Score("agreed", lambda rows: 100 * _mean_per_token(rows)),
}


@dataclass
class LmMetrics(MetricsSpec):
    """Scores the predictor's `LabelSums`. The scores `kl` and `agreement` need the teacher's targets."""

    recipe: LmRecipe

    def higher_is_better(self) -> Mapping[str, bool]:
        return {"perplexity": False, "kl": False, "agreement": True}

    def depends_on(self, name: str) -> list[str]:
        return [] if name == "perplexity" else ["teacher.model"]

    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        if not any(prediction["tokens"] for prediction in predictions):
            raise UserError(
                "No example has a reply to score. With teacher.generate, `dkd cache RECIPE` has the teacher write them."
            )
        examples = zip(records, predictions, strict=True)
        data_digest = digest([record["key"], prediction["tokens"]] for record, prediction in examples)
        teacher = Source(records[0].get(TEACHER_DIGEST_KEY), self.recipe.teacher.model)

        statistics = {}
        for name, score in _SCORES.items():
            if score.sum_key not in predictions[0]:  # Without the teacher's targets, there is only the perplexity.
                continue
            rows = np.array([[prediction[score.sum_key], prediction["tokens"]] for prediction in predictions], float)
            scored_against = teacher if self.depends_on(name) else None
            statistics[name] = Statistics(rows, score.reduce, data_digest, teacher=scored_against)
        return statistics

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        fields = {"text": _excerpt(record)}
        if prediction["tokens"]:
            for name, score in self.score([record], [prediction]).items():
                fields[name] = f"{score:.2f}"
        return fields

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        """Yields a table of the examples on which the first run's perplexity is highest, with each run's value."""
        first_run = runs[0]
        perplexities = [_perplexity(prediction) for prediction in first_run.predictions]
        worst_indices = np.argsort(perplexities)[::-1][:_WORST_EXAMPLES_SHOWN].tolist()

        rows: list[Any] = []
        for index in worst_indices:
            perplexity_by_run = [_perplexity(run.predictions[index]) for run in runs]
            rows.append([index + 1, _excerpt(first_run.records[index]), *perplexity_by_run])

        table = Table(["example", "text", *(run.name for run in runs)], rows)
        caption = f"The examples are ranked by the perplexities of {first_run.name}."
        yield ReportSection("worst", "The highest perplexities", caption, table=table)


def _perplexity(prediction: Mapping[str, float]) -> float:
    return float(np.exp(prediction["nll"] / max(1, prediction["tokens"])))


def _excerpt(record: Record) -> str:
    """Returns the start of a record's text or chat, on one line."""
    text = record.get("text") or "\n".join(message["content"] for message in record.get("messages", ()))
    words = text[: 2 * _CHARACTERS_SHOWN].split()  # Twice as many are taken, since runs of white space will shrink.
    return " ".join(words)[:_CHARACTERS_SHOWN]
