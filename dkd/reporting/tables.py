"""A table for the terminal, Markdown, LaTeX, CSV or HTML. Whatever its text holds stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rich.cells import cell_len

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's end, these two would be arguments.
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}


class Figures(str):
    """Numbers that are already written out, such as a mean with its spread."""


Cell = str | float | None
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def guarded(cell: object) -> object:
    """For a CSV file: text that a spreadsheet would take for a formula gets an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def without_empty_columns(self) -> Self:
        kept = [place for place in range(len(self.header)) if any(row[place] is not None for row in self.rows)]
        return replace(self, header=[self.header[k] for k in kept], rows=[[row[k] for k in kept] for row in self.rows])

    @property
    def _numeric(self) -> list[bool]:
        return [not any(type(row[place]) is str for row in self.rows) for place in range(len(self.header))]

    @property
    def _lines(self) -> list[list[str]]:
        return [[_written(cell) for cell in row] for row in (self.header, *self.rows)]

    def text(self) -> str:
        lines, numeric = self._lines, self._numeric
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(place: int, cell: str) -> str:
            room = " " * (widths[place] - cell_len(cell))
            return room + cell if numeric[place] else cell + room

        return "\n".join("  ".join(padded(*cell) for cell in enumerate(line)).rstrip() for line in lines)

    def markdown(self) -> str:
        header, *rows = (list(map(markdown_text, line)) for line in self._lines)
        rule = ["---:" if is_number else "---" for is_number in self._numeric]
        return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))

    def latex(self) -> str:
        """It needs the booktabs package."""
        header, *rows = (" & ".join(map(latex_text, line)) + r" \\" for line in self._lines)
        begin = r"\begin{tabular}{" + "".join("lr"[is_number] for is_number in self._numeric) + "}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])

    def csv(self) -> str:
        """Numbers keep every digit."""
        file = io.StringIO()
        for row in (self.header, *self.rows):
            csv.writer(file).writerow(map(guarded, row))
        return file.getvalue().removesuffix("\r\n")

    def html(self) -> str:
        kinds = [' class="number"' if is_number else ' dir="auto"' for is_number in self._numeric]

        def row(tag: str, line: list[str]) -> str:
            cells = (f"<{tag}{kind}>{html.escape(cell)}</{tag}>" for kind, cell in zip(kinds, line, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self._lines
        return "\n".join(["<table>", row("th", header), *(row("td", line) for line in rows), "</table>"])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in text)


def _written(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return "" if cell is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(cell))
