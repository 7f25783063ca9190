"""Writes a table for the terminal, Markdown, LaTeX, CSV or HTML. A cell's text is escaped, and so stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

from rich.cells import cell_len, chop_cells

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
_UNBROKEN_PIECE = re.compile(r"(?:\([^()]{1,20}\)\S*|[^ ]+?(?:/|(?<=\w)-(?=\w)|(?= )|$)| ) *")
"""What `wrap` keeps on one line: a short remark in brackets, or a word up to a slash or a hyphen in it."""
_COLUMN_GAP = "  "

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

    def text(self, max_width: int | None = None, *, has_rules: bool = False) -> str:
        """Returns the table for a terminal. Padding goes by `cell_len`, since some characters are twice as wide.

        With a `max_width`, the widest columns give way, and their cells take several lines. `has_rules` draws a line
        under the header and under the last row.
        """
        header, *rows = self._formatted_rows()
        widths = [max(cell_len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
        gaps_width = len(_COLUMN_GAP) * (len(widths) - 1)
        # A column stays two wide, which any character fits in.
        while max_width and sum(widths) + gaps_width > max_width and max(widths) > 2:
            widths[widths.index(max(widths))] -= 1

        numeric_columns = self._numeric_columns()
        rule = ["-" * (sum(widths) + gaps_width)] if has_rules else []
        lines = _text_lines(header, widths, numeric_columns) + rule
        for row in rows:
            lines += _text_lines(row, widths, numeric_columns)
        return "\n".join(lines + rule)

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


def _text_lines(row: Sequence[str], widths: Sequence[int], numeric_columns: Sequence[bool]) -> list[str]:
    """Returns a row for a terminal. It takes several lines if a cell is wider than its column."""
    wrapped_cells = [wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
    lines = []
    for parts in zip_longest(*wrapped_cells, fillvalue=""):
        cells = []
        for part, width, is_numeric in zip(parts, widths, numeric_columns, strict=True):
            padding = " " * (width - cell_len(part))
            cells.append(padding + part if is_numeric else part + padding)
        lines.append(_COLUMN_GAP.join(cells).rstrip())
    return lines


def wrap(text: str, width: int) -> list[str]:
    """Breaks text into lines that fit in `width` columns of a terminal. There is always at least one line.

    Unlike `textwrap`, it knows wide characters, keeps an interval whole, and breaks a model's name after its slash.
    """
    text = one_line(text)
    if cell_len(text) <= width:
        return [text]

    lines = [""]
    for piece in _UNBROKEN_PIECE.findall(text):
        word = piece.rstrip(" ")
        for part in chop_cells(word, width):
            if lines[-1] and cell_len(lines[-1] + part) > width:
                lines.append("")
            lines[-1] += part
        lines[-1] += piece.removeprefix(word)
    return [line.rstrip(" ") for line in lines]


def one_line(text: str) -> str:
    """Replaces line breaks and other control characters with spaces, so that a terminal acts on none of them."""
    return _CONTROL_CHARACTER.sub(" ", text)


def _format_cell(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return one_line(str(cell))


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
