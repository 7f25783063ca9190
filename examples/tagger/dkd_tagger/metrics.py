"""Scores a tagger by the share of words that it tags correctly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dkd import api
from dkd_tagger.recipe import Recipe


def accuracy(rows: np.ndarray) -> float:
    correct_words, all_words = rows.sum(axis=0)
    return 100 * correct_words / all_words


@dataclass
class TaggerMetrics(api.MetricsSpec):
    recipe: Recipe

    def higher_is_better(self) -> dict[str, bool]:
        return {"accuracy": True}

    def statistics(self, records: Sequence[api.Record], predictions: Sequence[list[str]]) -> dict[str, api.Statistics]:
        rows = []
        for record, predicted_tags in zip(records, predictions, strict=True):
            is_correct = np.array(record["tags"]) == np.array(predicted_tags)
            rows.append([is_correct.sum(), len(is_correct)])
        return {"accuracy": api.Statistics(np.array(rows), accuracy, data=api.digest(records))}
