"""Lays a comparison out as tables: the scores as a paper has them, the differences with their tests, and the costs.

The keys that are read here are listed at `comparison.Comparison`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from dkd.reporting.tables import Cell, NumericText, Table, escape_latex, escape_markdown
from dkd.review.comparison import Comparison
from dkd.runs.verdict import Row
from dkd.runs.verdict_display import MEASURES

_SIGNIFICANCE_LEVEL = 0.05
_COST_FIELDS = ["parameters", "bytes", "examples_per_second", "runtime", "timed_on"]
_COST_FIGURES = ["parameters", "size on disk", "examples/s"]
_TABLE_WRITERS: dict[str, Callable[[Table], str]] = {
    "text": Table.text,
    "markdown": Table.markdown,
    "latex": Table.latex,
}
_TEXT_ESCAPERS: dict[str, Callable[[str], str]] = {"text": str, "markdown": escape_markdown, "latex": escape_latex}


def format_comparison(comparison: Comparison, table_format: str) -> str:
    """Returns a comparison as "text", "markdown", "latex" or "csv"."""
    if table_format == "csv":
        return _long_table(comparison).csv()

    write_table = _TABLE_WRITERS[table_format]
    escape = _TEXT_ESCAPERS[table_format]
    paragraphs = [write_table(scores_table(comparison)), escape(caption(comparison))]
    differences = differences_table(comparison)
    if differences.rows:
        paragraphs.append(write_table(differences))
    if _shows_costs(comparison):
        paragraphs.append(write_table(_costs_table(comparison)))
        paragraphs.append(escape(_costs_caption(comparison)))
    return "\n\n".join(paragraphs)


def scores_table(comparison: Comparison) -> Table:
    """Returns a table with a row for each system, and a column for each metric on each split."""
    systems = comparison["systems"]
    columns = list(dict.fromkeys((split, metric) for system in systems for split, metric, _ in _scores_of(system)))
    has_several_splits = len({split for split, _ in columns}) > 1
    titles = [f"{split} {metric}" if has_several_splits else metric for split, metric in columns]

    rows = []
    for system in systems:
        num_seeds = len(system["seeds"]) if _has_several_seeds(comparison) else None
        row: list[Cell] = [system["name"], num_seeds]
        for split, metric in columns:
            score = system["scores"].get(split, {}).get(metric)
            row.append(_format_score(score) if score else None)
        rows.append(row)
    return Table(["run", "seeds", *titles], rows).without_empty_columns()


def differences_table(comparison: Comparison) -> Table:
    """Returns a table with a row for each score that was tested against the baseline's."""
    rows: list[list[Cell]] = []
    for system in comparison["systems"]:
        for split, metric, score in _scores_of(system):
            if "p" not in score:  # Only a score that was tested has a p-value.
                continue
            difference = NumericText(f"{score['difference']:+.2f}")
            interval = NumericText(f"{_format_bound(score['low'])} to {_format_bound(score['high'])}")
            p_value = NumericText(_format_p_value(score["p"]))
            rows.append([system["name"], split, metric, difference, interval, p_value])
    return Table(["run", "split", "score", "difference", "95% interval", "p"], rows)


def caption(comparison: Comparison) -> str:
    """Returns the sentences that explain `scores_table`."""
    systems = comparison["systems"]
    sentences = [f"Scores on {', '.join(comparison['splits'])}.", *_sentences_on_the_teacher(comparison)]
    if _has_several_seeds(comparison):
        sentences.append("± is the standard deviation over seeds.")
    if sum(bool(system["scores"]) for system in systems) > 1:
        sentences.append(
            f"† marks a difference from {comparison['baseline']} with p < {_SIGNIFICANCE_LEVEL}, "
            f"by {comparison['test']}."
        )
    return " ".join(sentences)


def _sentences_on_the_teacher(comparison: Comparison) -> list[str]:
    """Returns what a reader must know of the splits on which the teacher's predictions were used."""
    sentences = []
    for split, scored in comparison["splits"].items():
        if not scored["teacher"]:
            continue
        sentences.append(f"The teacher is {scored['teacher']}.")
        if scored["reference"] == "teacher":
            sentences.append(f"{split} has no gold answers, so its scores are against the teacher's predictions.")
        if scored["examples"] < scored["split_examples"]:
            sentences.append(
                f"Every row is scored on the {scored['examples']:,} of the {scored['split_examples']:,} examples in "
                f"{split} that the teacher predicted."
            )
    return list(dict.fromkeys(sentences))


def _shows_costs(comparison: Comparison) -> bool:
    """Returns whether sizes and speeds are shown. They are where a teacher or an outside model is compared."""
    return any(system["kind"] in ("model", "teacher") and system["costs"] for system in comparison["systems"])


def _costs_table(comparison: Comparison) -> Table:
    """Returns a table of each system's size and speed. It says what each was timed on if that is not the same."""
    shows_conditions = len(_timing_conditions(comparison)) > 1
    rows: list[list[Cell]] = []
    for system in comparison["systems"]:
        costs = system["costs"]
        if not costs:
            continue
        model = Row(role="student", name=system["name"], **costs)
        figures = [MEASURES[label](model) for label in _COST_FIGURES]
        cells = [NumericText(figure) if figure else None for figure in figures]
        conditions = costs["timed_on"] if shows_conditions else None
        rows.append([model.name, *cells, model.runtime, conditions])
    return Table(["run", *_COST_FIGURES, "runtime", "timed on"], rows).without_empty_columns()


def _costs_caption(comparison: Comparison) -> str:
    conditions = _timing_conditions(comparison)
    if len(conditions) > 1:
        return "The speeds were measured in different conditions. Compare only those that were timed on the same."
    return f"Timed on {conditions.pop()}." if conditions else "No model was timed."


def _timing_conditions(comparison: Comparison) -> set[str]:
    all_costs = [system["costs"] for system in comparison["systems"] if system["costs"]]
    return {costs["timed_on"] for costs in all_costs if costs["timed_on"]}


def _long_table(comparison: Comparison) -> Table:
    """Returns a table for other programs to read, with a row for each score of each system, and nothing rounded."""
    fields = ["mean", "sd", "difference", "low", "high", "p"]
    cost_fields = _COST_FIELDS if _shows_costs(comparison) else []
    # A spreadsheet has no caption to say that a split was sampled, or that its answers are the teacher's.
    uses_teacher = any(scored["teacher"] for scored in comparison["splits"].values())
    split_fields = ["examples", "reference"] if uses_teacher else []

    rows = []
    for system in comparison["systems"]:
        costs = [(system["costs"] or {}).get(field) for field in cost_fields]
        for split, metric, score in _scores_of(system):
            values = [score.get(field) for field in fields]
            values += [comparison["splits"][split][field] for field in split_fields]
            rows.append([system["name"], len(system["seeds"]), split, metric, *values, *costs])
    return Table(["run", "seeds", "split", "score", *fields, *split_fields, *cost_fields], rows)


def _scores_of(system: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each score of a system, after its split and its metric."""
    for split, scores in system["scores"].items():
        for metric, score in scores.items():
            yield split, metric, score


def _has_several_seeds(comparison: Comparison) -> bool:
    return any(len(system["seeds"]) > 1 for system in comparison["systems"])


def _format_score(score: dict[str, Any]) -> NumericText:
    """Returns a score as `mean ± sd`, after a † if it differs significantly from the baseline's."""
    text = f"{score['mean']:.2f}"
    if score["sd"] is not None:
        text += f" ± {score['sd']:.2f}"
    if "p" in score and score["p"] < _SIGNIFICANCE_LEVEL:
        text = f"†{text}"
    return NumericText(text)


def _format_bound(bound: float) -> str:
    """Rounds an end of an interval, but never so that the interval seems to reach 0."""
    would_round_to_zero = 0 < abs(bound) < 0.005
    return f"{bound:+.1g}" if would_round_to_zero else f"{bound:+.2f}"


def _format_p_value(p: float) -> str:
    """Rounds a p-value, but never from below the significance level up to it."""
    if p < 0.0005:  # It would round to 0.000.
        return "< 0.001"
    if p < _SIGNIFICANCE_LEVEL:
        p = min(p, _SIGNIFICANCE_LEVEL - 0.001)
    return f"{p:.3f}"
