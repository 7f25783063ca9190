"""The look of every figure."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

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


def panels(count: int = 1, *, height: float = 3.2, **options: Any) -> tuple[Figure, list[Any]]:
    """Up to three in a row, or four as a square."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(9 if count > 1 else 7, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    figure.legend(handles, labels, loc="outside upper center", ncols=max(1, 90 // (max(map(len, labels)) + 6)))


def bars(groups: Sequence[str], series: Mapping[str, Sequence[float | None]], measure: str) -> Figure:
    figure, (axes,) = panels()
    width, drawn = 0.8 / len(series), []
    for number, values in enumerate(series.values()):
        places = np.arange(len(groups)) + (number + 0.5) * width - 0.4
        drawn.append(axes.bar(places, np.array(values, float), width))
        if len(groups) * len(series) <= 18:
            axes.bar_label(drawn[-1], fmt="%.1f", fontsize=8)
    axes.set(xticks=range(len(groups)), xticklabels=groups, ylabel=measure)
    axes.grid(False, axis="x")
    legend(figure, drawn, list(series))
    return figure


def log_scale(axes: Any, low: float, *, has_zero: bool) -> None:
    """Along x, with plain numbers. A 0 gets a place below the lowest other value."""
    axes.set_xscale("symlog", linthresh=low) if has_zero else axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
