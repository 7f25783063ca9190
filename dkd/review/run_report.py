"""A report on runs: their scores and curves, and then what their task finds."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import torch

from dkd.distributed.devices import local_device
from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.review import score_tables
from dkd.review.comparison import compare
from dkd.review.runs import Run, distinctly_named
from dkd.runs.metrics_file import VALIDATED
from dkd.sdk.data import Record
from dkd.sdk.metrics import AnalyzedRun
from dkd.sdk.models.exports import MODEL
from dkd.sdk.teacher import Assets
from dkd.training.rescoring import find_training_cache, open_split

_POINTS = 200


def sections(runs: Sequence[Run], split: str, limit: int) -> Iterator[ReportSection]:
    named, device = {name: run for name, (run,) in distinctly_named([[run] for run in runs]).items()}, local_device()
    if runs[0].measures(split):
        comparison = compare(runs, [split])
        yield ReportSection("scores", "Scores", score_tables.note(comparison), table=score_tables.scores(comparison))
        if (tests := score_tables.differences(comparison)).rows:
            yield ReportSection("tests", f"Differences from {comparison['baseline']}", "", table=tests)
    yield _curves(named)
    analyzed = [
        AnalyzedRun(name, run.folder.path / MODEL, *run.scored(split), partial(_inputs, run, split, limit, device))
        for name, run in named.items()
    ]
    yield from runs[0].task.metrics_spec.report(analyzed, device)


def _inputs(run: Run, split: str, limit: int, device: torch.device) -> tuple[list[Record], Assets | None]:
    cache = find_training_cache(run.task, run.folder)
    chunks = open_split(run.task, split, cache, device).chunks(run.task.student_spec.eval_batch_size, 0, 1)
    return list(islice(chain.from_iterable(chunks), limit)), cache.assets if cache else None


def _curves(runs: dict[str, Run]) -> ReportSection:
    metric = next(iter(runs.values())).task.metrics_spec.chosen
    titles = {term: term for run in runs.values() for term in run.task.student_spec.weights()}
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
    return ReportSection("losses", "Loss terms", text, figure)
