"""Reports on translators: their BLEU by sentence length, and the sentences on which they do worst or differ most."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from sacrebleu.metrics import CHRF

from dkd.api import AnalyzedRun, ReportSection, Table, bar_chart
from dkd.tasks.translation.metrics.bleu import Scorer, bleu_statistics, corpus_bleu
from dkd.tasks.translation.recipe import TranslationRecipe

_LENGTH_GROUPS = 5
_SENTENCES_SHOWN = 10


def report_sections(recipe: TranslationRecipe, runs: Sequence[AnalyzedRun]) -> Iterator[ReportSection]:
    """Yields the report's sections. Each further run is compared with the first, and all have the same records."""
    first_run, *other_runs = runs
    if any("target" not in record for record in first_run.records):
        return  # A split of sources has no references. The report's own section compares it with the teacher.

    yield _length_section(recipe, runs)
    for run_index, other_run in enumerate(other_runs, start=1):
        yield _differences_section(f"differences-{run_index}", first_run, other_run)
    if not other_runs:
        yield _worst_section(first_run)


def _length_section(recipe: TranslationRecipe, runs: Sequence[AnalyzedRun]) -> ReportSection:
    """Returns a chart and a table of each run's BLEU on groups of sentences with sources of similar length."""
    sources = [record["source"] for record in runs[0].records]
    masks_by_label = _group_by_length(sources, recipe.data.source)

    scores_by_run: dict[str, Sequence[float | None]] = {}
    for run in runs:
        references = [record["target"] for record in run.records]
        scorer = Scorer(recipe.data.target, references)
        statistics = bleu_statistics(scorer.cased, run.predictions, references)
        scores_by_run[run.name] = [corpus_bleu(statistics[mask]) for mask in masks_by_label.values()]

    labels = list(masks_by_label)
    figure = bar_chart(labels, scores_by_run, "BLEU")
    figure.axes[0].set_xlabel("words and signs in the source")

    group_sizes = [int(mask.sum()) for mask in masks_by_label.values()]
    rows = list(zip(labels, group_sizes, *scores_by_run.values(), strict=True))
    table = Table(["length", "sentences", *scores_by_run], rows)

    text = "Cased sacreBLEU of each group of sentences, by the length of the source."
    return ReportSection("length", "BLEU by sentence length", text, figure, table)


def _group_by_length(sentences: list[str], language: str) -> dict[str, np.ndarray]:
    """Divides sentences into groups of about equal size. Returns each group's mask, under a label such as `8–11`."""
    tokenize = Scorer(language, sentences).cased.tokenizer
    lengths = np.array([len(tokenize(sentence).split()) for sentence in sentences])

    quantiles = np.linspace(0, 1, _LENGTH_GROUPS + 1)[1:]  # The quantile 0 is no group's upper bound.
    upper_bounds = np.unique(np.quantile(lengths, quantiles, method="lower"))

    masks_by_label = {}
    # Each group starts just above the one before it. Subtracting 1 makes the first start at the shortest length.
    for previous_longest, longest in pairwise([lengths.min() - 1, *upper_bounds]):
        shortest = previous_longest + 1
        label = f"{shortest}–{longest}" if shortest < longest else f"{longest}"
        masks_by_label[label] = (shortest <= lengths) & (lengths <= longest)
    return masks_by_label


def _differences_section(name: str, first_run: AnalyzedRun, second_run: AnalyzedRun) -> ReportSection:
    """Returns the section called `name`, with the sentences on which the two runs' chrF scores differ most."""
    first_scores = _sentence_chrf(first_run)
    second_scores = _sentence_chrf(second_run)
    gaps = np.abs(first_scores - second_scores)
    # Sentences with equal scores are left out.
    widest_first = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
    table = _sentence_table([first_run, second_run], [first_scores, second_scores], widest_first)

    same_count = sum(left == right for left, right in zip(first_run.predictions, second_run.predictions, strict=True))
    text = f"By sentence chrF. The two give the same translation for {same_count:,} of {len(gaps):,} sentences."
    return ReportSection(name, f"Where {first_run.name} and {second_run.name} differ most", text, table=table)


def _worst_section(run: AnalyzedRun) -> ReportSection:
    scores = _sentence_chrf(run)
    worst_first = np.argsort(scores, kind="stable")
    table = _sentence_table([run], [scores], worst_first)

    text = "By sentence chrF. Name a second run to see where the two differ most."
    return ReportSection("worst", "The worst translations", text, table=table)


def _sentence_chrf(run: AnalyzedRun) -> np.ndarray:
    """Returns the chrF of each of a run's translations."""
    chrf = CHRF()
    scores = [
        chrf.sentence_score(prediction, [record["target"]]).score
        for prediction, record in zip(run.predictions, run.records, strict=True)
    ]
    return np.array(scores)


def _sentence_table(runs: Sequence[AnalyzedRun], scores_by_run: Sequence[np.ndarray], indices: np.ndarray) -> Table:
    """Shows the sentences at the first few `indices`, with source, reference, and each run's translation and chrF."""
    rows: list[list[str | float | None]] = []
    for index in indices[:_SENTENCES_SHOWN].tolist():
        record = runs[0].records[index]
        rows.append([index + 1, "source", record["source"], None])
        rows.append([None, "reference", record["target"], None])
        for run, scores in zip(runs, scores_by_run, strict=True):
            rows.append([None, run.name, run.predictions[index], float(scores[index])])
    return Table(["line", "from", "text", "chrF"], rows)
