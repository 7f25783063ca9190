"""A translator's scores, its files of predictions, and the paired test that compares two."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.lines import read_lines
from dkd.io.storage import write_text
from dkd.reporting.progress import counted
from dkd.reporting.sections import ReportSection
from dkd.sdk.data import Record
from dkd.sdk.metrics import AnalyzedRun, MetricsSpec, Scores, Significance, Statistics
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.metrics.bleu import Scorer, bleu_statistics, corpus_bleu, score, warn_if_tokenised
from dkd.tasks.translation.recipe import TranslationRecipe

_LINES_TO_CHECK = 1000


@dataclass
class TranslationMetrics(MetricsSpec):
    test_name = "a paired bootstrap over sentences"

    recipe: TranslationRecipe
    corpus: Corpus

    def higher_is_better(self) -> Mapping[str, bool]:
        return {"bleu": True, "bleu_lc_tok": True, "chrf": True}

    def check(self, records: Iterable[Record] | None = None) -> None:
        data = self.recipe.data
        if records is None:
            split = data.train if self.corpus.is_held_out(data.validation) else data.validation
            lines = self.corpus.lines(split, data.target) if self.corpus.find(split, data.target) else ()
            references = list(islice(lines, _LINES_TO_CHECK))
        else:
            references = [record["target"] for record in islice(records, _LINES_TO_CHECK)]
            warn_if_tokenised(references, f"{data.validation}.{data.target}")
        Scorer(data.target, references)

    def score(self, records: Sequence[Record], predictions: Sequence[str]) -> Scores:
        return score(predictions, [record["target"] for record in records], self.recipe.data.target)

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[str]) -> None:
        write_text(folder / f"{split}.{self.recipe.data.target}.txt", "".join(f"{line}\n" for line in predictions))

    def show(self, record: Record, prediction: str) -> dict[str, str]:
        return {"source": record["source"], "student": prediction, "reference": record["target"]}

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[str]:
        lines = list(read_lines(path := find(f"{split}.{self.recipe.data.target}.txt")))
        if len(lines) != len(records):
            raise UserError(
                f"{path} has {counted(len(lines), 'lines')}, and {split} has {len(records):,}. "
                "It needs one for each sentence, and no blank ones after them."
            )
        warn_if_tokenised(lines, path)
        return [unicodedata.normalize("NFC", line) for line in lines]

    def statistics(self, records: Sequence[Record], predictions: Sequence[str]) -> dict[str, Statistics]:
        sides, data = (predictions, [record["target"] for record in records]), digests.of_values(records)
        scorer = Scorer(self.recipe.data.target, sides[1])
        cased = bleu_statistics(scorer.cased, *sides)
        lowered = bleu_statistics(scorer.pretokenized, *map(scorer.lower_and_tokenize, sides))
        return {"bleu": Statistics(cased, corpus_bleu, data), "bleu_lc_tok": Statistics(lowered, corpus_bleu, data)}

    def significance(self, difference: float, resampled: np.ndarray, units: int) -> Significance:
        """The middle 95% of the resampled differences, and the two-sided p that goes with that interval.

        No p is below the sign test's least. Of two equal outputs sacreBLEU says 0.001, and this says 1.
        """
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
        beyond_zero = min(np.sum(resampled <= 0), np.sum(resampled >= 0))
        p = min(1, max(2 * (beyond_zero + 1) / (len(resampled) + 1), 0.5 ** (units - 1)))
        sizes = np.abs(resampled)
        theirs = (np.sum(sizes - sizes.mean() > abs(difference)) + 1) / (len(sizes) + 1) if sizes.any() else 1
        return Significance(low, high, float(p), float(theirs))

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        from dkd.tasks.translation.analysis.report import sections

        return sections(self.recipe, runs)
