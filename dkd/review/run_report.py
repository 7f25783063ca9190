"""The sections of a report on runs: their scores, their loss curves, and then what their task finds."""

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
from dkd.review.runs import Run, name_groups
from dkd.runs.metrics_file import VALIDATION_PREFIX
from dkd.sdk.data import Record
from dkd.sdk.metrics import AnalyzedRun
from dkd.sdk.models.exports import MODEL
from dkd.sdk.teacher import Assets
from dkd.training.rescoring import find_training_cache, open_split

_MAX_POINTS_IN_A_CURVE = 200
_MIN_POINTS_WITHOUT_MARKERS = 30


def sections(runs: Sequence[Run], split: str, limit: int) -> Iterator[ReportSection]:
    """Yields the sections of a report on one split. A task may predict again for the split's first `limit` records."""
    # Each run is made a group of its own, only so that it gets a distinct name.
    runs_by_name = {name: group[0] for name, group in name_groups([[run] for run in runs]).items()}
    device = local_device()

    if runs[0].statistics(split):  # A split without answers has no scores.
        comparison = compare(runs, [split])
        scores = score_tables.scores_table(comparison)
        yield ReportSection("scores", "Scores", score_tables.caption(comparison), table=scores)
        differences = score_tables.differences_table(comparison)
        if differences.rows:
            yield ReportSection("tests", f"Differences from {comparison['baseline']}", "", table=differences)

    yield _loss_curves(runs_by_name)

    analyzed_runs = []
    for name, run in runs_by_name.items():
        records, predictions = run.records_and_predictions(split)
        read_inputs = partial(_read_inputs, run, split, limit, device)
        analyzed_runs.append(AnalyzedRun(name, run.folder.path / MODEL, records, predictions, read_inputs))
    yield from runs[0].task.metrics_spec.report(analyzed_runs, device)


def _read_inputs(run: Run, split: str, limit: int, device: torch.device) -> tuple[list[Record], Assets | None]:
    """Returns a split's first records with their arrays, and the assets of the run's cache if that is still there."""
    cache = find_training_cache(run.task, run.folder)
    # The 0 and the 1 ask for every chunk, from the first on.
    chunks = open_split(run.task, split, cache, device).chunks(run.task.student_spec.eval_batch_size, 0, 1)
    records = list(islice(chain.from_iterable(chunks), limit))
    return records, cache.assets if cache else None


def _loss_curves(runs_by_name: dict[str, Run]) -> ReportSection:
    """Plots each loss term, and the validation score, against the step."""
    runs = list(runs_by_name.values())
    title_by_key = {term: term for run in runs for term in run.task.student_spec.weights()}
    metric = runs[0].task.metrics_spec.chosen
    title_by_key[VALIDATION_PREFIX + metric] = f"validation {metric}"

    figure, panels = figures.make_panels(len(title_by_key), height=2.7, sharex=True)
    for run_index, run in enumerate(runs):
        rows = [row for row, _ in run.folder.metrics()]
        for axes, (key, title) in zip(panels, title_by_key.items(), strict=True):
            axes.set(title=title, xlabel="step")
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            if not points:
                continue
            # The points are [points, 2]. Each stretch of them is drawn as its mean step and its mean value.
            stretches = np.array_split(np.array(points), min(_MAX_POINTS_IN_A_CURVE, len(points)))
            steps, values = np.array([stretch.mean(axis=0) for stretch in stretches]).T
            marker = "o" if len(points) < _MIN_POINTS_WITHOUT_MARKERS else ""
            axes.plot(steps, values, color=f"C{run_index}", marker=marker, markersize=4)
    figures.add_legend(figure, panels[-1].lines, list(runs_by_name))

    text = f"Each term before its weight. A long curve is drawn as the means of {_MAX_POINTS_IN_A_CURVE} stretches."
    return ReportSection("losses", "Loss terms", text, figure)
