"""Lays out the table that ends a run, once for the terminal, the model card, the report and MLflow."""

from collections.abc import Callable

from rich.filesize import decimal

from dkd.reporting.tables import Cell, Table, escape_markdown, one_line, wrap
from dkd.runs.verdict import Row, Verdict, format_score

TERMINAL_WIDTH = 80
"""The width is fixed, so that a terminal and a log file show the same."""
_UNKNOWN = "-"
_COUNT_UNITS = ((1e9, "B"), (1e6, "M"))

MEASURES: dict[str, Callable[[Row], str | None]] = {
    "examples": lambda row: None if row.examples is None else f"{row.examples:,}",
    "parameters": lambda row: _format_parameters(row.parameters) if row.parameters else None,
    "size on disk": lambda row: decimal(row.bytes) if row.bytes else None,
    "examples/s": lambda row: _format_speed(row.examples_per_second) if row.examples_per_second else None,
    "runtime": lambda row: row.runtime,
}
"""What the table says of each model after its scores, by label. A function returns None for what is unknown."""


def _format_parameters(count: int) -> str:
    for unit, suffix in _COUNT_UNITS:
        if count >= unit:
            return f"{format_score(count / unit)}{suffix}"
    return f"{count:,}"


def _format_speed(examples_per_second: float) -> str:
    return f"{examples_per_second:,.0f}" if examples_per_second >= 100 else format_score(examples_per_second)


def score_cell(row: Row, name: str) -> str | None:
    """Returns a model's score with its interval, as "36.4 (34.9 to 37.8)", or None if it has no such score."""
    score = row.scores.get(name)
    if score is None:
        return None
    text = score.text(row.examples)
    interval = score.interval_text(row.examples)
    return f"{text} ({interval})" if interval else text


def verdict_table(verdict: Verdict) -> Table:
    """Returns the table. It has a column for each model, so its width does not grow with the number of scores."""
    models = verdict.rows
    # The student comes last and has the most scores, so its order is kept. The summary's score leads.
    score_names = list(dict.fromkeys(name for model in reversed(models) for name in model.scores))
    score_names.sort(key=lambda name: name != verdict.metric)

    lines: list[tuple[str, list[str | None]]] = [("model", [model.name for model in models])]
    for name in score_names:
        lines.append((name, [score_cell(model, name) for model in models]))
    for label, describe in MEASURES.items():
        lines.append((label, [describe(model) for model in models]))

    rows: list[list[Cell]] = []
    for label, cells in lines:
        if any(cells):
            rows.append([label, *(cell or _UNKNOWN for cell in cells)])
    return Table([f"on {verdict.split}", *(verdict.label(model.role) for model in models)], rows)


def footnotes(verdict: Verdict) -> list[str]:
    """Returns the sentences that say how the table was measured, and why it lacks what it lacks."""
    sentences = []
    if any(score.low is not None for row in verdict.rows for score in row.scores.values()):
        sentences.append("In brackets: 95% intervals.")
    if any(row.examples_per_second for row in verdict.rows):
        sentences.append(f"Timed on {verdict.device}.")

    # Models that have the same note share a line.
    labels_by_note: dict[str, list[str]] = {}
    for row in verdict.rows:
        if row.note:
            labels_by_note.setdefault(row.note, []).append(verdict.label(row.role))
    for note, labels in labels_by_note.items():
        sentences.append(f"{' and '.join(labels).capitalize()}: {note}")
    return sentences


def summary_sentence(verdict: Verdict) -> str:
    return f"{verdict.label('student').capitalize()}: {verdict.summary}."


def verdict_text(verdict: Verdict) -> str:
    """Returns the table as plain text, followed by its footnotes, its summary and its cautions."""
    lines = [verdict_table(verdict).text(TERMINAL_WIDTH, has_rules=True)]
    for footnote in footnotes(verdict):
        lines += wrap(footnote, TERMINAL_WIDTH)

    lines += ["", *wrap(summary_sentence(verdict), TERMINAL_WIDTH)]
    for caution in verdict.cautions:
        first_line, *further_lines = wrap(caution, TERMINAL_WIDTH - 2)
        lines.append(f"! {first_line}")
        lines += [f"  {line}" for line in further_lines]
    return "\n".join(lines)


def verdict_markdown(verdict: Verdict) -> str:
    """Returns the summary and the cautions in Markdown, followed by the table and its footnotes."""
    paragraphs = [
        f"**{_as_markdown(summary_sentence(verdict))}**",
        "\n".join(f"- {_as_markdown(caution)}" for caution in verdict.cautions),
        verdict_table(verdict).markdown(),
        _as_markdown(" ".join(footnotes(verdict))),
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _as_markdown(text: str) -> str:
    return escape_markdown(one_line(text))


def small_split_scores(verdict: Verdict | None, split: str) -> dict[str, str] | None:
    """Returns the student's scores on a split that is too small for percentages, as texts such as "2 of 3".

    It returns None if the split has no such score, and its scores can then be shown as `results.json` has them.
    """
    row = verdict.small_splits.get(split) if verdict else None
    if not row:
        return None
    return {name: score.text(row.examples) for name, score in row.scores.items()}
