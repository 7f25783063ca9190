"""Scores a translator, writes and reads its files of predictions, and tests the difference between two translators."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.api import (
    AnalyzedRun,
    MetricsSpec,
    Record,
    ReportSection,
    Significance,
    Statistics,
    TableScore,
    UserError,
    digest,
    format_count,
    read_lines,
    write_text_atomically,
)
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.metrics.bleu import (
    Scorer,
    bleu_statistics,
    chrf_statistics,
    corpus_bleu,
    corpus_chrf,
    score,
    warn_if_tokenised,
)
from dkd.tasks.translation.recipe import TranslationRecipe

_LINES_TO_CHECK = 1000


@dataclass
class TranslationMetrics(MetricsSpec):
    """The metrics spec of the translation task. A prediction is one line of text."""

    test_name = "a paired bootstrap over sentences"

    recipe: TranslationRecipe
    corpus: Corpus

    def higher_is_better(self) -> Mapping[str, bool]:
        return {"bleu": True, "bleu_lc_tok": True, "chrf": True}

    def check(self, records: Iterable[Record] | None = None) -> None:
        """Refuses a target language whose word splitter is not installed, and warns of tokenised references.

        `records` are the validation pairs. Without them, the references come from the corpus, if it is on this machine.
        """
        data = self.recipe.data
        if records is None:
            references = self._first_references_in_corpus()
        else:
            references = self._references(list(islice(records, _LINES_TO_CHECK)))
            warn_if_tokenised(references, f"{data.validation}.{data.target}")
        Scorer(data.target, references)  # Making one loads the word splitter.

    def _first_references_in_corpus(self) -> list[str]:
        """Returns the first target lines of the split that validation draws on, or none if its file is not here."""
        data = self.recipe.data
        split = data.train if self.corpus.is_held_out(data.validation) else data.validation
        if self.corpus.has_only_sources(split) or not self.corpus.find(split, data.target):
            return []
        return list(islice(self.corpus.lines(split, data.target), _LINES_TO_CHECK))

    def score(self, records: Sequence[Record], predictions: Sequence[str]) -> dict[str, Any]:
        return score(predictions, self._references(records), self.recipe.data.target)

    def statistics(self, records: Sequence[Record], predictions: Sequence[str]) -> dict[str, Statistics]:
        if _lack_targets(records):
            return {}
        references = self._references(records)
        scorer = Scorer(self.recipe.data.target, references)

        cased_rows = bleu_statistics(scorer.cased, predictions, references)
        lowered_rows = bleu_statistics(
            scorer.pretokenized, scorer.lower_and_tokenize(predictions), scorer.lower_and_tokenize(references)
        )

        data_digest = digest(records)
        return {
            "bleu": Statistics(cased_rows, corpus_bleu, data_digest),
            "bleu_lc_tok": Statistics(lowered_rows, corpus_bleu, data_digest),
        }

    def table_scores(self, records: Sequence[Record], predictions: Sequence[str]) -> dict[str, TableScore]:
        """Returns `bleu` and `chrf`, which are what sacreBLEU's command gives for the same text and target language."""
        if _lack_targets(records):
            return {}
        references = self._references(records)
        bleu_rows = bleu_statistics(Scorer(self.recipe.data.target, references).cased, predictions, references)
        chrf_rows = chrf_statistics(predictions, references)

        data_digest = digest(records)
        return {
            "BLEU": TableScore(Statistics(bleu_rows, corpus_bleu, data_digest)),
            "chrF": TableScore(Statistics(chrf_rows, corpus_chrf, data_digest)),
        }

    def teacher_references(self, records: Sequence[Record], teacher_predictions: Sequence[str]) -> list[Record] | None:
        if not _lack_targets(records):
            return None
        return [record | {"target": text} for record, text in zip(records, teacher_predictions, strict=True)]

    def depends_on(self, name: str) -> list[str]:
        """Returns the teacher's keys if validation is scored against its translations."""
        if self.corpus.has_only_sources(self.recipe.data.validation):
            return ["teacher.translator", "teacher.prefix", "teacher.beam", "teacher.precision"]
        return []

    def _references(self, records: Sequence[Record]) -> list[str]:
        if _lack_targets(records):
            raise UserError(
                f"These sentences have no translations into {self.recipe.data.target} to be scored against, and no "
                "cache has the teacher's. Add their file, or list the split in data.test and run `dkd cache RECIPE`."
            )
        return [record["target"] for record in records]

    def significance(self, difference: float, resampled: np.ndarray, units: int) -> Significance:
        """Returns the middle 95% of the resampled differences, and the two-sided p that goes with that interval.

        `difference` is the observed difference in BLEU, `resampled` has the difference in each bootstrap sample, and
        `units` is the number of sentences.
        """
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()

        # p is twice the share of the samples on the rarer side of 0. Adding 1 keeps it above 0.
        minority_count = int(min(np.sum(resampled <= 0), np.sum(resampled >= 0)))
        p = 2 * (minority_count + 1) / (len(resampled) + 1)
        # p is at least the p of a sign test in which all the sentences agree, which matters only when they are few.
        lowest_p = 0.5 ** (units - 1)
        p = min(1.0, max(p, lowest_p))
        return Significance(low, high, p, _sacrebleu_p(difference, resampled))

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[str]) -> None:
        write_text_atomically(folder / self._predictions_name(split), "".join(f"{line}\n" for line in predictions))

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[str]:
        path = find(self._predictions_name(split))
        lines = list(read_lines(path))
        if len(lines) != len(records):
            raise UserError(
                f"{path} has {format_count(len(lines), 'lines')}, and {split} has {len(records):,}. "
                "It needs one for each sentence, and no blank ones after them."
            )

        warn_if_tokenised(lines, path)
        return [unicodedata.normalize("NFC", line) for line in lines]

    def _predictions_name(self, split: str) -> str:
        return f"{split}.{self.recipe.data.target}.txt"

    def show(self, record: Record, prediction: str) -> dict[str, str]:
        texts = {"source": record["source"], "student": prediction}
        if "target" in record:
            texts["reference"] = record["target"]
        return texts

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        from dkd.tasks.translation.analysis.report import report_sections  # It imports matplotlib.

        return report_sections(self.recipe, runs)


def _lack_targets(records: Sequence[Record]) -> bool:
    """Returns whether the records are of a split that has only its sources."""
    return any("target" not in record for record in records)


def _sacrebleu_p(difference: float, resampled: np.ndarray) -> float:
    """Returns the p that `sacrebleu --paired-bs` gives for an observed `difference` and its bootstrap samples.

    The exception is two systems that never differ: sacreBLEU gives 0.001 for them, and this returns 1.
    """
    magnitudes = np.abs(resampled)
    if not magnitudes.any():
        return 1.0
    # Centring the magnitudes on their mean stands in for the hypothesis that the two systems are equally good.
    extreme_count = np.sum(magnitudes - magnitudes.mean() > abs(difference))
    return float((extreme_count + 1) / (len(magnitudes) + 1))
