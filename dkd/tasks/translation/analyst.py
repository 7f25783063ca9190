"""Compares translators by a paired bootstrap with sacreBLEU's samples, and shows where they differ."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sacrebleu.metrics import BLEU, CHRF

from dkd import digests, figures
from dkd.analyst import Analyst, Finding, Measure, Subject, Verdict
from dkd.errors import UserError
from dkd.lines import read_lines
from dkd.progress import counted
from dkd.tables import Cell, Table
from dkd.task import Record
from dkd.tasks.translation.metrics import Scorer, warn_if_tokenised
from dkd.tasks.translation.recipe import TranslationRecipe

_LENGTH_GROUPS = 5
_SENTENCES_SHOWN = 10


def _tallies(bleu: BLEU, hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """sentences × (both lengths, the matches of each order, the n-grams of each order)"""
    each = (bleu.corpus_score([line], [[reference]]) for line, reference in zip(hypotheses, references, strict=True))
    return np.array([[one.sys_len, one.ref_len, *one.counts, *one.totals] for one in each])


def _bleu(sums: np.ndarray) -> float:
    length, reference_length, *grams = sums.tolist()
    return BLEU.compute_bleu(grams[:4], grams[4:], length, reference_length, smooth_method="exp").score


@dataclass
class TranslationAnalyst(Analyst):
    method = "a paired bootstrap over sentences"

    recipe: TranslationRecipe

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[str]:
        lines = list(read_lines(path := find(f"{split}.{self.recipe.data.target}.txt")))
        if len(lines) != len(records):
            raise UserError(
                f"{path} has {counted(len(lines), 'lines')}, and {split} has {len(records):,}. "
                "It needs one for each sentence, and no blank ones after them."
            )
        warn_if_tokenised(lines, path)
        return [unicodedata.normalize("NFC", line) for line in lines]

    def measures(self, records: Sequence[Record], predictions: Sequence[str]) -> dict[str, Measure]:
        sides, data = (predictions, [record["target"] for record in records]), digests.of_values(records)
        scorer = Scorer(self.recipe.data.target, sides[1])
        return {
            "bleu": Measure(_tallies(scorer.cased, *sides), _bleu, data),
            "bleu_lc_tok": Measure(_tallies(scorer.pretokenized, *map(scorer.lower_and_tokenize, sides)), _bleu, data),
        }

    def verdict(self, difference: float, resampled: np.ndarray, units: int) -> Verdict:
        """The middle 95% of the resampled differences, and the two-sided p that goes with that interval.

        No p is below the sign test's least. Of two equal outputs sacreBLEU says 0.001, and this says 1.
        """
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
        beyond_zero = min(np.sum(resampled <= 0), np.sum(resampled >= 0))
        p = min(1, max(2 * (beyond_zero + 1) / (len(resampled) + 1), 0.5 ** (units - 1)))
        sizes = np.abs(resampled)
        theirs = (np.sum(sizes - sizes.mean() > abs(difference)) + 1) / (len(sizes) + 1) if sizes.any() else 1
        return Verdict(low, high, float(p), float(theirs))

    def findings(self, subjects: Sequence[Subject], device: torch.device) -> Iterator[Finding]:
        yield self._by_length(subjects)
        for number, other in enumerate(subjects[1:], 1):
            yield _differences(subjects[0], other, number)
        if len(subjects) == 1:
            yield _worst(subjects[0])

    def _by_length(self, subjects: Sequence[Subject]) -> Finding:
        sources = [record["source"] for record in subjects[0].records]
        split = Scorer(self.recipe.data.source, sources).cased.tokenizer
        lengths = np.array([len(split(source).split()) for source in sources])
        cuts = np.quantile(lengths, np.linspace(0, 1, _LENGTH_GROUPS + 1)[1:], method="lower")
        edges = pairwise([lengths.min() - 1, *np.unique(cuts)])
        groups = {
            f"{low + 1}–{high}" if high > low + 1 else f"{high}": (low < lengths) & (lengths <= high)
            for low, high in edges
        }
        scores: dict[str, Sequence[float | None]] = {}
        for subject in subjects:
            tallies = self.measures(subject.records, subject.predictions)["bleu"].tallies
            scores[subject.name] = [_bleu(tallies[chosen].sum(axis=0)) for chosen in groups.values()]
        figure = figures.bars(list(groups), scores, "BLEU")
        figure.axes[0].set_xlabel("words and signs in the source")
        rows = zip(groups, [int(chosen.sum()) for chosen in groups.values()], *scores.values(), strict=True)
        text = "Cased sacreBLEU of each group of sentences, by the length of the source."
        return Finding(
            "length", "BLEU by sentence length", text, figure, Table(["length", "sentences", *scores], list(rows))
        )


def _sentence_scores(subject: Subject) -> np.ndarray:
    pairs, chrf = zip(subject.predictions, subject.records, strict=True), CHRF()
    return np.array([chrf.sentence_score(line, [record["target"]]).score for line, record in pairs])


def _sentences(subjects: Sequence[Subject], scores: Sequence[np.ndarray], places: np.ndarray) -> Table:
    rows: list[list[Cell]] = []
    for place in places[:_SENTENCES_SHOWN].tolist():
        record = subjects[0].records[place]
        rows += [[place + 1, "source", record["source"], None], [None, "reference", record["target"], None]]
        rows += [
            [None, one.name, one.predictions[place], float(s[place])] for one, s in zip(subjects, scores, strict=True)
        ]
    return Table(["line", "from", "text", "chrF"], rows)


def _differences(first: Subject, second: Subject, number: int) -> Finding:
    scores = _sentence_scores(first), _sentence_scores(second)
    gaps = np.abs(scores[0] - scores[1])
    same = sum(one == other for one, other in zip(first.predictions, second.predictions, strict=True))
    table = _sentences([first, second], scores, np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)])
    text = f"By sentence chrF. The two give the same translation for {same:,} of {len(gaps):,} sentences."
    return Finding(f"differences-{number}", f"Where {first.name} and {second.name} differ most", text, table=table)


def _worst(subject: Subject) -> Finding:
    scores = _sentence_scores(subject)
    text = "By sentence chrF. Name a second run to see where the two differ most."
    table = _sentences([subject], [scores], np.argsort(scores, kind="stable"))
    return Finding("worst", "The worst translations", text, table=table)
