"""A report on translators: BLEU by sentence length, and where they differ most."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from sacrebleu.metrics import CHRF

from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, Table
from dkd.sdk.metrics import AnalyzedRun
from dkd.tasks.translation.metrics.bleu import Scorer, bleu_statistics, corpus_bleu
from dkd.tasks.translation.recipe import TranslationRecipe

_LENGTH_GROUPS = 5
_SENTENCES_SHOWN = 10


def sections(recipe: TranslationRecipe, runs: Sequence[AnalyzedRun]) -> Iterator[ReportSection]:
    yield _by_length(recipe, runs)
    for number, other in enumerate(runs[1:], 1):
        yield _differences(runs[0], other, number)
    if len(runs) == 1:
        yield _worst(runs[0])


def _by_length(recipe: TranslationRecipe, runs: Sequence[AnalyzedRun]) -> ReportSection:
    sources = [record["source"] for record in runs[0].records]
    split = Scorer(recipe.data.source, sources).cased.tokenizer
    lengths = np.array([len(split(source).split()) for source in sources])
    cuts = np.quantile(lengths, np.linspace(0, 1, _LENGTH_GROUPS + 1)[1:], method="lower")
    edges = pairwise([lengths.min() - 1, *np.unique(cuts)])
    groups = {
        f"{low + 1}–{high}" if high > low + 1 else f"{high}": (low < lengths) & (lengths <= high) for low, high in edges
    }
    scores: dict[str, Sequence[float | None]] = {}
    for run in runs:
        references = [record["target"] for record in run.records]
        rows = bleu_statistics(Scorer(recipe.data.target, references).cased, run.predictions, references)
        scores[run.name] = [corpus_bleu(rows[chosen]) for chosen in groups.values()]
    figure = figures.bars(list(groups), scores, "BLEU")
    figure.axes[0].set_xlabel("words and signs in the source")
    lines = zip(groups, [int(chosen.sum()) for chosen in groups.values()], *scores.values(), strict=True)
    text = "Cased sacreBLEU of each group of sentences, by the length of the source."
    table = Table(["length", "sentences", *scores], list(lines))
    return ReportSection("length", "BLEU by sentence length", text, figure, table)


def _sentence_scores(run: AnalyzedRun) -> np.ndarray:
    pairs, chrf = zip(run.predictions, run.records, strict=True), CHRF()
    return np.array([chrf.sentence_score(line, [record["target"]]).score for line, record in pairs])


def _sentences(runs: Sequence[AnalyzedRun], scores: Sequence[np.ndarray], places: np.ndarray) -> Table:
    rows: list[list[Cell]] = []
    for place in places[:_SENTENCES_SHOWN].tolist():
        record = runs[0].records[place]
        rows += [[place + 1, "source", record["source"], None], [None, "reference", record["target"], None]]
        rows += [[None, one.name, one.predictions[place], float(s[place])] for one, s in zip(runs, scores, strict=True)]
    return Table(["line", "from", "text", "chrF"], rows)


def _differences(first: AnalyzedRun, second: AnalyzedRun, number: int) -> ReportSection:
    scores = _sentence_scores(first), _sentence_scores(second)
    gaps = np.abs(scores[0] - scores[1])
    same = sum(one == other for one, other in zip(first.predictions, second.predictions, strict=True))
    table = _sentences([first, second], scores, np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)])
    text = f"By sentence chrF. The two give the same translation for {same:,} of {len(gaps):,} sentences."
    title = f"Where {first.name} and {second.name} differ most"
    return ReportSection(f"differences-{number}", title, text, table=table)


def _worst(run: AnalyzedRun) -> ReportSection:
    scores = _sentence_scores(run)
    text = "By sentence chrF. Name a second run to see where the two differ most."
    table = _sentences([run], [scores], np.argsort(scores, kind="stable"))
    return ReportSection("worst", "The worst translations", text, table=table)
