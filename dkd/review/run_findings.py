"""A report on runs: their scores and curves, and then what their task finds."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import torch

from dkd import figures
from dkd.analyst import Finding, Subject
from dkd.devices import local_device
from dkd.exports import MODEL
from dkd.review import score_tables
from dkd.review.comparison import compare
from dkd.review.runs import Run, distinctly_named
from dkd.task import Assets, Record
from dkd.training.metrics_file import VALIDATED
from dkd.training.rescoring import open_split, own_cache

_POINTS = 200


def findings(runs: Sequence[Run], split: str, limit: int) -> Iterator[Finding]:
    named, device = {name: run for name, (run,) in distinctly_named([[run] for run in runs]).items()}, local_device()
    if runs[0].measures(split):
        comparison = compare(runs, [split])
        yield Finding("scores", "Scores", score_tables.note(comparison), table=score_tables.scores(comparison))
        if (tests := score_tables.differences(comparison)).rows:
            yield Finding("tests", f"Differences from {comparison['baseline']}", "", table=tests)
    yield _curves(named)
    subjects = [
        Subject(name, run.folder.path / MODEL, *run.scored(split), partial(_inputs, run, split, limit, device))
        for name, run in named.items()
    ]
    yield from runs[0].analyst.findings(subjects, device)


def _inputs(run: Run, split: str, limit: int, device: torch.device) -> tuple[list[Record], Assets | None]:
    parts = own_cache(run.task, run.folder)
    chunks = open_split(run.task, split, parts, device).chunks(run.task.records_at_a_time, 0, 1)
    return list(islice(chain.from_iterable(chunks), limit)), parts.assets if parts else None


def _curves(runs: dict[str, Run]) -> Finding:
    metric = next(iter(runs.values())).task.chosen_metric
    titles = {term: term for run in runs.values() for term in run.task.weights()}
    titles[VALIDATED + metric] = f"validation {metric}"
    figure, each = figures.panels(len(titles), height=2.7, sharex=True)
    for number, run in enumerate(runs.values()):
        rows = [row for row, _ in run.folder.metrics()]
        for axes, (key, title) in zip(each, titles.items(), strict=True):
            axes.set(title=title, xlabel="step")
            if len(points := np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None])):
                means = np.array([part.mean(axis=0) for part in np.array_split(points, min(_POINTS, len(points)))])
                axes.plot(*means.T, color=f"C{number}", marker="o" if len(points) < 30 else "", markersize=4)
    figures.legend(figure, each[-1].lines, list(runs))
    text = f"Each term before its weight. A long curve is drawn as the means of {_POINTS} stretches."
    return Finding("losses", "Loss terms", text, figure)
