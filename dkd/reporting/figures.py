"""Gives every figure the same look. Importing this module sets matplotlib's defaults."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

TEACHER_COLOUR = "#333333"
TEACHER_LINE: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
"""The style of the line that marks a teacher's level."""

_LEGEND_WIDTH_IN_CHARACTERS = 90
_LEGEND_KEY_IN_CHARACTERS = 6
_BAR_GROUP_WIDTH = 0.8
_MAX_LABELLED_BARS = 18

matplotlib.rcParams.update(
    {
        "text.parse_math": False,  # A run may be called $x$.
        "axes.formatter.use_mathtext": False,
        "svg.fonttype": "none",  # The viewer sets the text, and so knows every script that it has a font for.
        "svg.hashsalt": "dkd",
        "font.size": 10,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.alpha": 0.25,
        "legend.frameon": False,
    }
)


def run_colour(run_index: int) -> str:
    """Returns the colour that a run has in every figure of a report."""
    return f"C{run_index}"


def make_panels(count: int = 1, *, height: float = 3.2, **options: Any) -> tuple[Figure, list[Any]]:
    """Returns a figure and the axes of its `count` panels. A row has up to three, but four make a square.

    `height` is a row's height in inches, and `options` go to `Figure.subplots`.
    """
    num_columns = 2 if count == 4 else min(count, 3)
    num_rows = math.ceil(count / num_columns)
    width = 9 if count > 1 else 7  # In inches.
    figure = Figure(figsize=(width, height * num_rows), layout="constrained")

    all_axes = list(figure.subplots(num_rows, num_columns, squeeze=False, **options).flat)
    for unused_axes in all_axes[count:]:
        unused_axes.remove()
    return figure, all_axes[:count]


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Puts a legend above a figure's panels, in as many columns as its labels fit in."""
    column_width = max(len(label) for label in labels) + _LEGEND_KEY_IN_CHARACTERS
    num_columns = max(1, _LEGEND_WIDTH_IN_CHARACTERS // column_width)
    figure.legend(handles, labels, loc="outside upper center", ncols=num_columns)


def bar_chart(groups: Sequence[str], series: Mapping[str, Sequence[float | None]], measure: str) -> Figure:
    """Returns a grouped bar chart.

    Args:
        groups: The label of each group of bars, along the x axis.
        series: A value for each group, by the series' name. None leaves a gap.
        measure: The label of the y axis.
    """
    figure, (axes,) = make_panels()
    bar_width = _BAR_GROUP_WIDTH / len(series)
    has_room_for_labels = len(groups) * len(series) <= _MAX_LABELLED_BARS

    containers = []
    for index, values in enumerate(series.values()):
        # These are the bars' centres. The series stand side by side, and each group is centred on its tick.
        positions = np.arange(len(groups)) + (index + 0.5) * bar_width - _BAR_GROUP_WIDTH / 2
        container = axes.bar(positions, np.array(values, float), bar_width)
        if has_room_for_labels:
            axes.bar_label(container, fmt="%.1f", fontsize=8)
        containers.append(container)

    axes.set(xticks=range(len(groups)), xticklabels=groups, ylabel=measure)
    axes.grid(False, axis="x")
    add_legend(figure, containers, list(series))
    return figure


def use_log_x_axis(axes: Any, lower_bound: float, *, has_zero: bool) -> None:
    """Makes the x axis logarithmic, and labels it with plain numbers.

    `lower_bound` is where the range of positive x values starts. A logarithmic axis has no place for 0, so if some x is
    0, set `has_zero`. The axis is then linear from 0 to `lower_bound`, and logarithmic above that.
    """
    if has_zero:
        axes.set_xscale("symlog", linthresh=lower_bound)
    else:
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")  # The minor ticks get no labels.
