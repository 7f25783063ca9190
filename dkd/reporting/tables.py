"""Writes a table for the terminal, Markdown, LaTeX, CSV or HTML. A cell's text is escaped, and so stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rich.cells import cell_len

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, LaTeX would take these two for arguments of the `\\` before them.
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|&$~]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")

Cell = str | float | None
"""The content of a table's cell. A float is shown with two decimals, and None as an empty cell."""


class NumericText(str):
    """Text that is aligned as a number, such as a mean with its spread."""


@dataclass(frozen=True)
class Table:
    """A table with a header. A column that holds no plain text is aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def without_empty_columns(self) -> Self:
        """Returns the table without the columns in which every cell is None."""
        indices = []
        for index in range(len(self.header)):
            if any(row[index] is not None for row in self.rows):
                indices.append(index)

        header = [self.header[index] for index in indices]
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, header=header, rows=rows)

    def text(self) -> str:
        """Returns the table for a terminal. Padding goes by `cell_len`, since some characters are twice as wide."""
        rows = self._formatted_rows()
        widths = [max(cell_len(cell) for cell in column) for column in zip(*rows, strict=True)]
        numeric_columns = self._numeric_columns()

        lines = []
        for row in rows:
            cells = []
            for cell, width, is_numeric in zip(row, widths, numeric_columns, strict=True):
                padding = " " * (width - cell_len(cell))
                cells.append(padding + cell if is_numeric else cell + padding)
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def markdown(self) -> str:
        """Returns the table in GitHub's Markdown."""
        header, *rows = [[escape_markdown(cell) for cell in row] for row in self._formatted_rows()]
        rule = ["---:" if is_numeric else "---" for is_numeric in self._numeric_columns()]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def latex(self) -> str:
        """Returns the table as a `tabular`, which needs the booktabs package."""
        header, *rows = [" & ".join(map(escape_latex, row)) + r" \\" for row in self._formatted_rows()]
        alignments = "".join("r" if is_numeric else "l" for is_numeric in self._numeric_columns())
        begin = r"\begin{tabular}{" + alignments + "}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])

    def csv(self) -> str:
        """Returns the table as CSV, in which numbers keep every digit."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        for row in (self.header, *self.rows):
            writer.writerow(escape_formula(cell) for cell in row)
        return buffer.getvalue().removesuffix("\r\n")

    def html(self) -> str:
        """Returns the table as an HTML element. Each cell of text takes the direction of its own script."""
        attributes = ['class="number"' if is_numeric else 'dir="auto"' for is_numeric in self._numeric_columns()]
        lines = ["<table>"]
        for index, row in enumerate(self._formatted_rows()):
            tag = "th" if index == 0 else "td"
            cells = [
                f"<{tag} {attribute}>{html.escape(cell)}</{tag}>"
                for attribute, cell in zip(attributes, row, strict=True)
            ]
            lines.append(f"<tr>{''.join(cells)}</tr>")
        lines.append("</table>")
        return "\n".join(lines)

    def _numeric_columns(self) -> list[bool]:
        """Returns whether each column is free of plain text. `NumericText` is not plain, hence the exact type check."""
        return [all(type(row[index]) is not str for row in self.rows) for index in range(len(self.header))]

    def _formatted_rows(self) -> list[list[str]]:
        """Returns the header and then the rows, with each cell as text."""
        return [[_format_cell(cell) for cell in row] for row in (self.header, *self.rows)]


def _format_cell(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return _CONTROL_CHARACTER.sub(" ", str(cell))


def escape_formula(cell: object) -> object:
    """Returns a cell for a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell):
        return f"'{cell}"
    return cell


def escape_markdown(text: str) -> str:
    """Escapes text so that Markdown shows it as it is."""
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", text)


def escape_latex(text: str) -> str:
    """Escapes text so that LaTeX shows it as it is."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)
