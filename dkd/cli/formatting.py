"""Turns the results that several commands print into text."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from dkd.commands.output import format_scores
from dkd.reporting.tables import one_line

if TYPE_CHECKING:
    from dkd.config.recipe import Tracking

_SAMPLES_SHOWN = 3


def evaluation_lines(results: dict[str, Any], whereabouts: Sequence[str] = ()) -> list[str]:
    """Returns a few of a student's predictions, its scores on each split, and last the table with its teacher.

    `whereabouts` are lines that say where the results are kept. They come before the table.
    """
    # These import pydantic, which `dkd --help` does without.
    from dkd.runs.verdict import Verdict
    from dkd.runs.verdict_display import small_split_scores, verdict_text

    verdict = Verdict.of(results)
    lines = []
    for sample in results["samples"][:_SAMPLES_SHOWN]:
        for field, text in sample.items():
            label = verdict.subject if verdict and field == "student" else field
            lines.append(f"{label:>10}  {one_line(str(text))}")
        lines.append("")

    split_width = max(len(split) for split in results["scores"])
    for split, scores in results["scores"].items():
        counts = small_split_scores(verdict, split)
        if counts:
            lines.append(_scores_line(split.ljust(split_width), counts))
            continue

        overall_scores = {name: value for name, value in scores.items() if not isinstance(value, dict)}
        lines.append(_scores_line(split.ljust(split_width), overall_scores))

        # A nested dict breaks the scores down, as by language.
        breakdowns = [value for value in scores.values() if isinstance(value, dict)]
        for breakdown in breakdowns:
            name_width = max((len(name) for name in breakdown), default=0)
            for name, group_scores in breakdown.items():
                lines.append(_scores_line(f"  {name.ljust(name_width)}", group_scores))

    if whereabouts:
        lines += ["", *whereabouts]
    if verdict:
        lines += ["", verdict_text(verdict)]
    return lines


def _scores_line(label: str, scores: dict[str, Any]) -> str:
    return f"{label}  " + "  ".join(format_scores(scores))


def cache_lines(summary: dict[str, Any]) -> list[str]:
    """Returns the lines that end a cache job: where the cache is, how large it is, and how to see what it holds."""
    columns = summary["parts"].values() if "parts" in summary else [summary]
    size = sum(split["bytes"] for column in columns for split in column["splits"].values())
    return [
        f"The cache, of {decimal(size)}, is in {summary['cache']}",
        f"To see what it holds: {shlex.join(['dkd', 'inspect', summary['cache']])}",
    ]


def tracking_lines(tracking: "Tracking", folder: Path) -> list[str]:
    """Returns the line that says how to see a run or a sweep in MLflow, or no line if tracking is off."""
    if tracking.database:
        return [f"To open MLflow: {shlex.join(['dkd', 'ui', str(folder)])}"]
    if tracking.is_off:
        return []
    return [f"MLflow has it at {tracking.flat()['uri']}"]
