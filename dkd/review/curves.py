"""The sections of a report that follow runs step by step: each validation score, and each loss term."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dkd.config.recipe import flatten
from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import wrap
from dkd.review.runs import Run
from dkd.runs.metrics_file import VALIDATION_PREFIX

_MAX_POINTS_IN_A_CURVE = 200
_MIN_POINTS_WITHOUT_MARKERS = 30
_TITLE_WIDTH = 28

_MetricsRows = Sequence[dict[str, Any]]


def sections(runs_by_name: Mapping[str, Run]) -> Iterator[ReportSection]:
    """Yields the curves of the overall validation scores, of their parts if there are any, and of the loss terms."""
    first_name, first_run = next(iter(runs_by_name.items()))
    rows_by_run = {name: [row for row, _ in run.folder.metrics()] for name, run in runs_by_name.items()}

    keys = dict.fromkeys(key for rows in rows_by_run.values() for row in rows for key in row)
    names = [key.removeprefix(VALIDATION_PREFIX) for key in keys if key.startswith(VALIDATION_PREFIX)]
    chosen = first_run.task.metrics_spec.chosen
    names.sort(key=lambda name: name != chosen)

    # A dotted name is a part of a score, such as one language's.
    overall_names = [name for name in names if "." not in name or name == chosen]
    part_names = [name for name in names if name not in overall_names]
    if overall_names:
        yield _validation_curves("validation", "Validation scores", overall_names, rows_by_run, first_name, first_run)
    if part_names:
        yield _validation_curves("parts", "Validation scores in parts", part_names, rows_by_run, first_name, first_run)

    terms = {term: term for run in runs_by_name.values() for term in run.task.student_spec.weights()}
    figure, _ = _plot_curves(terms, rows_by_run)
    _add_legend(figure, list(rows_by_run), has_teacher=False)
    text = f"Each term before its weight. A long curve is drawn as the means of {_MAX_POINTS_IN_A_CURVE} stretches."
    yield ReportSection("losses", "Loss terms", text, figure)


def _validation_curves(
    section_name: str,
    title: str,
    score_names: Sequence[str],
    rows_by_run: Mapping[str, _MetricsRows],
    first_name: str,
    first_run: Run,
) -> ReportSection:
    """Plots some validation scores, with the level of the first run's teacher and the step that the run exported."""
    title_by_key = {VALIDATION_PREFIX + name: _panel_title(name) for name in score_names}
    figure, panels = _plot_curves(title_by_key, rows_by_run)

    results = first_run.folder.results() or {}
    levels = _teacher_levels(first_run, results)
    for axes, name in zip(panels, score_names, strict=True):
        axes.axvline(results["best_step"], color=figures.run_colour(0), linestyle=":", linewidth=1)
        if name in levels:
            axes.axhline(levels[name], color=figures.TEACHER_COLOUR, **figures.TEACHER_LINE)
    _add_legend(figure, list(rows_by_run), has_teacher=any(name in levels for name in score_names))

    text = "The dotted line marks the exported step."
    if len(rows_by_run) > 1:
        text = f"The dotted line marks the exported step of {first_name}."
    if first_run.folder.teacher_rows(first_run.task.data_spec.splits.validation):
        text += " The teacher was scored on a sample of the split."
    return ReportSection(section_name, title, text, figure)


def _panel_title(score_name: str) -> str:
    return "\n".join(wrap(score_name.replace(".", " "), _TITLE_WIDTH))


def _teacher_levels(run: Run, results: Mapping[str, Any]) -> dict[str, float]:
    """Returns the teacher's validation scores by their dotted names.

    A teacher that lacks some of the student's parts, such as a language, has averages of other things than the
    student's. Then only its parts are returned.
    """
    split = run.task.data_spec.splits.validation
    teacher_scores = results.get("teacher_scores") or {}
    scores = flatten(teacher_scores.get(split) or {})
    levels = {name: value for name, value in scores.items() if isinstance(value, float)}

    student_parts = [name for name in flatten(results["scores"].get(split, {})) if "." in name]
    if all(name in scores for name in student_parts):
        return levels
    return {name: value for name, value in levels.items() if "." in name}


def _plot_curves(title_by_key: Mapping[str, str], rows_by_run: Mapping[str, _MetricsRows]) -> tuple[Figure, list[Any]]:
    """Returns a figure and its panels. Each panel has every run's curve for one key of `metrics.jsonl`."""
    figure, panels = figures.make_panels(len(title_by_key), height=2.7)
    last_step = max((rows[-1]["step"] for rows in rows_by_run.values() if rows), default=1)

    for axes, (key, title) in zip(panels, title_by_key.items(), strict=True):
        axes.set(title=title, xlabel="step", xlim=(0, 1.04 * last_step))
        axes.locator_params(axis="x", integer=True, nbins=5)
        for run_index, rows in enumerate(rows_by_run.values()):
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            if not points:
                continue
            # The points are [points, 2]. Each stretch of them is drawn as its mean step and its mean value.
            stretches: list[np.ndarray] = np.array_split(np.array(points), min(_MAX_POINTS_IN_A_CURVE, len(points)))
            steps, values = np.array([stretch.mean(axis=0) for stretch in stretches]).T
            marker = "o" if len(points) < _MIN_POINTS_WITHOUT_MARKERS else ""
            axes.plot(steps, values, color=figures.run_colour(run_index), marker=marker, markersize=4)
    return figure, panels


def _add_legend(figure: Figure, run_names: list[str], *, has_teacher: bool) -> None:
    handles = [Line2D([], [], color=figures.run_colour(run_index)) for run_index in range(len(run_names))]
    labels = list(run_names)
    if has_teacher:
        handles.append(Line2D([], [], color=figures.TEACHER_COLOUR, **figures.TEACHER_LINE))
        labels.append("teacher")
    figures.add_legend(figure, handles, labels)
