"""The sections that open a report: the table that ended a run, and a plot of each model's score against its speed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, NumericText, Table
from dkd.runs.verdict import ROLE_LABELS, Row, Verdict
from dkd.runs.verdict_display import MEASURES, footnotes, score_cell, summary_sentence, verdict_table

_MAX_NAMED_STUDENTS = 8
_MAX_LABELLED_POINTS = 4
_MIN_RATIO_FOR_LOG_AXIS = 100
_OTHER_STUDENTS = "other students"


class _Model(NamedTuple):
    label: str
    row: Row
    colour: str


class _Cost(NamedTuple):
    """What the scores are plotted against."""

    name: str
    axis_label: str
    of: Callable[[Row], float | None]


_SPEED = _Cost("speed", "examples a second", lambda row: row.examples_per_second)
_SIZE = _Cost("size", "parameters, in millions", lambda row: row.parameters / 1e6 if row.parameters else None)


def sections(verdicts: Mapping[str, Verdict | None], remark: str = "") -> Iterator[ReportSection]:
    """Yields the first run's table, and then a plot of all the runs.

    Args:
        verdicts: Each run's verdict, by the run's name. A run of an earlier release has none.
        remark: A sentence for the plot's caption.
    """
    first_name = next((name for name, verdict in verdicts.items() if verdict), "")
    first = verdicts.get(first_name)
    if not first:
        return

    yield ReportSection(
        "verdict",
        summary_sentence(first),
        f"This is the table of the run “{first_name}”." if len(verdicts) > 1 else "",
        table=verdict_table(first),
        cautions=first.cautions,
        footnote=" ".join(footnotes(first)),
    )
    if first.metric:
        yield _score_against_cost(first, verdicts, remark)


def _score_against_cost(first: Verdict, verdicts: Mapping[str, Verdict | None], remark: str) -> ReportSection:
    """Plots the runs that can be compared with the `first`. If its student was not timed, size stands in for speed."""
    metric = first.metric
    student = first.row("student")
    assert metric
    assert student
    cost = _SPEED if student.examples_per_second else _SIZE

    models: list[_Model] = []
    left_out: dict[str, list[str]] = {}
    for run_index, (name, verdict) in enumerate(verdicts.items()):
        reason = _reason_to_leave_out(verdict, first, cost)
        if reason:
            left_out.setdefault(reason, []).append(name)
        elif verdict:
            _add_models(models, name, verdict, figures.run_colour(run_index), is_alone=len(verdicts) == 1)

    corner = ("top " if first.higher_is_better else "bottom ") + ("right" if cost is _SPEED else "left")
    sentences = [f"Scores on {first.split}, with 95% intervals. Towards the {corner} is better.", remark]
    if cost is _SIZE:
        sentences.append("The student was not timed, so size stands in for speed.")
    sentences += [f"Left out, {reason}: {', '.join(names)}." for reason, names in left_out.items()]

    figure = _plot(models, metric, cost) if cost.of(student) else None
    table = _table_of_models(models, metric) if len(verdicts) > 1 else None
    text = " ".join(sentence for sentence in sentences if sentence)
    return ReportSection("speed", f"{metric} against {cost.name}", text, figure, table)


def _reason_to_leave_out(verdict: Verdict | None, first: Verdict, cost: _Cost) -> str | None:
    student = verdict.row("student") if verdict else None
    if not verdict or not student:
        return "for lack of such a table"
    if (verdict.split, verdict.reference) != (first.split, first.reference) or first.metric not in student.scores:
        return "as scored in another way"
    if cost is _SPEED and not student.examples_per_second:
        return "as not timed"
    if cost is _SPEED and verdict.device != first.device:
        return "as timed on another device"
    return None


def _add_models(models: list[_Model], run_name: str, verdict: Verdict, colour: str, *, is_alone: bool) -> None:
    """Adds a run's models to the list. A teacher or an untrained student that several runs share is there once."""
    for row in verdict.rows:
        label = ROLE_LABELS[row.role]
        if row.role == "student":
            models.append(_Model(label if is_alone else run_name, row, colour))
            continue

        namesakes = [model.row for model in models if model.row.role == row.role]
        if any(other.name == row.name and other.scores == row.scores for other in namesakes):
            continue
        if namesakes:
            models.append(_Model(f"{label} ({run_name})", row, colour))
        else:
            models.append(_Model(label, row, figures.TEACHER_COLOUR if row.role == "teacher" else colour))


def _plot(models: Sequence[_Model], metric: str, cost: _Cost) -> Figure:
    figure, (axes,) = figures.make_panels(height=3.6)
    students = [model for model in models if model.row.role == "student"]

    handles_by_label = {}
    for model in models:
        if len(students) > _MAX_NAMED_STUDENTS and any(model is other for other in students[1:]):
            model = model._replace(label=_OTHER_STUDENTS, colour="darkgrey")
        handle = _draw(axes, model, metric, cost, is_labelled=len(models) <= _MAX_LABELLED_POINTS)
        if handle:
            handles_by_label[model.label] = handle

    costs = [value for value in (cost.of(model.row) for model in models) if value]
    axes.margins(x=0.15, y=0.12)
    if max(costs) / min(costs) >= _MIN_RATIO_FOR_LOG_AXIS:
        figures.use_log_x_axis(axes, min(costs), has_zero=False)
    else:
        axes.set_xlim(0, 1.2 * max(costs))

    is_share = students[0].row.scores[metric].correct is not None
    axes.set(xlabel=cost.axis_label, ylabel=f"{metric} (%)" if is_share else metric)
    figures.add_legend(figure, list(handles_by_label.values()), list(handles_by_label))
    return figure


def _draw(axes: Any, model: _Model, metric: str, cost: _Cost, *, is_labelled: bool) -> Any:
    """Draws what is known of a model, and returns its key for the legend, or None if there was nothing to draw.

    A teacher's score is also a line across the plot. A teacher with no score is a line at its speed.
    """
    row = model.row
    score = row.scores.get(metric)
    x = cost.of(row)

    line = None
    if row.role == "teacher" and score:
        line = axes.axhline(score.value, color=model.colour, **figures.TEACHER_LINE)
    elif row.role == "teacher" and x:
        line = axes.axvline(x, color=model.colour, **figures.TEACHER_LINE)
    if not score or not x:
        return line

    if score.low is not None and score.high is not None:
        axes.plot([x, x], [score.low, score.high], color=model.colour, marker="_", markersize=8, linewidth=1.2)
    (point,) = axes.plot(
        x,
        score.value,
        "D" if row.role == "teacher" else "o",
        color=model.colour,
        markerfacecolor="white" if row.role == "initial" else model.colour,
        markersize=7,
        zorder=2 if model.label == _OTHER_STUDENTS else 3,
    )
    if is_labelled:
        # The untrained student is as fast as the trained one, so its label goes on the other side.
        side = -1 if row.role == "initial" else 1
        axes.annotate(
            score.text(row.examples),
            (x, score.value),
            xytext=(8 * side, 4),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            color=model.colour,
        )
    return point


def _table_of_models(models: Sequence[_Model], metric: str) -> Table:
    """Returns a table with a row for each model, since there may be many."""
    rows = []
    for model in models:
        row: list[Cell] = [model.label, score_cell(model.row, metric)]
        for label, describe in MEASURES.items():
            text = describe(model.row)
            row.append(NumericText(text) if text and label != "runtime" else text)
        rows.append(row)
    return Table(["model", metric, *MEASURES], rows).without_empty_columns()
