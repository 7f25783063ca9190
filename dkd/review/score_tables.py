"""A comparison as tables: the scores as a paper has them, and the differences with their tests."""

from collections.abc import Callable, Iterator
from typing import Any

from dkd.reporting.tables import Cell, Figures, Table, latex_text, markdown_text

Comparison = dict[str, Any]
_LEVEL = 0.05


def _cells(system: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    return ((split, name, cell) for split, cells in system["scores"].items() for name, cell in cells.items())


def scores(comparison: Comparison) -> Table:
    systems = comparison["systems"]
    columns = list(dict.fromkeys((split, name) for system in systems for split, name, _ in _cells(system)))
    has_splits, has_seeds = len(dict(columns)) > 1, any(len(system["seeds"]) > 1 for system in systems)
    rows: list[list[Cell]] = []
    for system in systems:
        cells = [system["scores"].get(split, {}).get(name) for split, name in columns]
        seeds = len(system["seeds"]) if has_seeds else None
        rows.append([system["name"], seeds, *(cell and _score(cell) for cell in cells)])
    titles = (f"{split} {name}" if has_splits else name for split, name in columns)
    return Table(["run", "seeds", *titles], rows).without_empty_columns()


def _score(cell: dict[str, Any]) -> Figures:
    spread = "" if cell["sd"] is None else f" ± {cell['sd']:.2f}"
    return Figures(("†" if cell.get("p", 1) < _LEVEL else "") + f"{cell['mean']:.2f}{spread}")


def differences(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for system in comparison["systems"]:
        for split, name, cell in (one for one in _cells(system) if "p" in one[2]):
            test = f"{cell['difference']:+.2f}", f"{_bound(cell['low'])} to {_bound(cell['high'])}", _p_value(cell["p"])
            rows.append([system["name"], split, name, *map(Figures, test)])
    return Table(["run", "split", "score", "difference", "95% interval", "p"], rows)


def _bound(value: float) -> str:
    """Rounding must not make an interval seem to reach 0, nor move p across the level."""
    return f"{value:+.1g}" if 0 < abs(value) < 0.005 else f"{value:+.2f}"


def _p_value(p: float) -> str:
    if p < 0.0005:
        return "< 0.001"
    return f"{min(p, _LEVEL - 0.001) if p < _LEVEL else p:.3f}"


def note(comparison: Comparison) -> str:
    systems = comparison["systems"]
    sentences = [f"Scores on {', '.join(systems[0]['scores'])}."]
    if any(len(system["seeds"]) > 1 for system in systems):
        sentences.append("± is the standard deviation over seeds.")
    if len(systems) > 1:
        sentences.append(
            f"† marks a difference from {comparison['baseline']} with p < {_LEVEL}, by {comparison['test']}."
        )
    return " ".join(sentences)


def _long(comparison: Comparison) -> Table:
    keys = ["mean", "sd", "difference", "low", "high", "p"]
    rows = [
        [system["name"], len(system["seeds"]), split, name, *map(cell.get, keys)]
        for system in comparison["systems"]
        for split, name, cell in _cells(system)
    ]
    return Table(["run", "seeds", "split", "score", *keys], rows)


def written(comparison: Comparison, form: str) -> str:
    if form == "csv":
        return _long(comparison).csv()
    writers: dict[str, tuple[Callable[[Table], str], Callable[[str], str]]] = {
        "text": (Table.text, str),
        "markdown": (Table.markdown, markdown_text),
        "latex": (Table.latex, latex_text),
    }
    (table, escape), tests = writers[form], differences(comparison)
    return "\n\n".join([table(scores(comparison)), escape(note(comparison)), *([table(tests)] if tests.rows else [])])
