"""Perplexity, and how near the student is to its teacher. Each is a mean over a split's predicted tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd import api
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.teacher import TEACHER

_WORST_SHOWN, _CHARACTERS_SHOWN = 20, 400


def _mean(rows: np.ndarray) -> float:
    """Of examples × (a sum over tokens, the tokens)."""
    return rows[:, 0].sum() / max(1, rows[:, 1].sum())


_SCORES = {
    "perplexity": ("nll", lambda rows: np.exp(_mean(rows))),
    "kl": ("kl", _mean),
    "agreement": ("agreed", lambda rows: 100 * _mean(rows)),
}


@dataclass
class LmMetrics(api.MetricsSpec):
    recipe: LmRecipe

    def higher_is_better(self) -> Mapping[str, bool]:
        return {"perplexity": False, "kl": False, "agreement": True}

    def depends_on(self, name: str) -> list[str]:
        return [] if name == "perplexity" else ["teacher.model"]

    def statistics(self, records: Sequence[api.Record], predictions: Sequence[Any]) -> dict[str, api.Statistics]:
        if not any(prediction["tokens"] for prediction in predictions):
            raise api.UserError(
                "No example has a reply to score. With teacher.generate, `dkd cache RECIPE` has the teacher write them."
            )
        pairs = zip(records, predictions, strict=True)
        data = api.digest([record["key"], prediction["tokens"]] for record, prediction in pairs)
        teacher = api.Source(records[0].get(TEACHER), self.recipe.teacher.model)

        statistics = {}
        for name, (key, reduce) in _SCORES.items():
            if key in predictions[0]:
                rows = np.array([[prediction[key], prediction["tokens"]] for prediction in predictions], float)
                statistics[name] = api.Statistics(
                    rows, reduce, data, teacher=teacher if self.depends_on(name) else None
                )
        return statistics

    def show(self, record: api.Record, prediction: Any) -> dict[str, str]:
        text = record.get("text") or "\n".join(message["content"] for message in record.get("messages", ()))
        shown = {"text": " ".join(text[: 2 * _CHARACTERS_SHOWN].split())[:_CHARACTERS_SHOWN]}
        scores = self.score([record], [prediction]) if prediction["tokens"] else {}
        return shown | {name: f"{score:.2f}" for name, score in scores.items()}

    def report(self, runs: Sequence[api.AnalyzedRun], device: torch.device) -> Iterator[api.ReportSection]:
        each = [[float(np.exp(one["nll"] / max(1, one["tokens"]))) for one in run.predictions] for run in runs]
        rows: list[Any] = [
            [
                place + 1,
                self.show(runs[0].records[place], runs[0].predictions[place])["text"],
                *(own[place] for own in each),
            ]
            for place in np.argsort(each[0])[::-1][:_WORST_SHOWN].tolist()
        ]
        table = api.Table(["example", "text", *(run.name for run in runs)], rows)
        yield api.ReportSection("worst", "The highest perplexities", f"By those of {runs[0].name}.", table=table)
