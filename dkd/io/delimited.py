"""Reads the cells of a CSV or TSV file. A cell's text stays as it is."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dkd.errors import UserError
from dkd.io.lines import LONGEST_LINE, any_lines

_ENCLOSED = r'"(?:[^"]|"")*+"'
_TSV_CELL = re.compile(rf'(?:({_ENCLOSED})|([^\t"]*+))(?:\t|$)')
_NUMBER = re.compile(r"[-+.\deE]*|NA")
_FEWEST_ENCLOSED_COMMAS = 10

csv.field_size_limit(LONGEST_LINE)


class _Row(NamedTuple):
    cells: list[str]
    lines: list[str]
    last_line: int


def read_cells(path: Path, delimiter: str) -> Iterator[tuple[list[str], str]]:
    """Yields each row that is not blank, with its place for messages."""
    is_quoted = delimiter != "\t" or _has_quoted_cells(path)
    width = 0
    may_have_stray_quotes = True
    for row in _rows(path, delimiter, is_quoted):
        is_blank = not any(cell.strip() for cell in row.cells)
        width = width or (0 if is_blank else len(row.cells))
        if may_have_stray_quotes and _may_be_several_rows(row, delimiter, width):
            others = (other for other in _rows(path, delimiter, is_quoted) if len(other.lines) > 1)
            if all(_may_be_several_rows(other, delimiter, width) for other in others):
                raise UserError(
                    f"{path}, line {row.last_line - len(row.lines) + 1}: a cell starts with a quote that is closed "
                    f"only on line {row.last_line}, which would make one row of several. If the quotes are text, "
                    "enclose each such cell and double the quotes inside it. If it is one cell, save the file as JSONL."
                )
            may_have_stray_quotes = False  # Its other cells show that it does have line breaks in quotes.

        if not is_blank:
            yield row.cells, f"{path}, line {row.last_line}"


def _rows(path: Path, delimiter: str, is_quoted: bool) -> Iterator[_Row]:
    lines_of_row: list[str] = []

    def lines() -> Iterator[str]:
        for line in any_lines(path):
            lines_of_row.append(line)
            yield f"{line}\n"

    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=_has_space_after(delimiter, path),
        strict=True,
    )
    try:
        for cells in reader:
            yield _Row(cells, lines_of_row.copy(), reader.line_num)
            lines_of_row.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not valid CSV ({error}). Check its quotes.") from None


def _has_space_after(delimiter: str, path: Path) -> bool:
    """Whether the first row is typed as `id, question`. The space then belongs to the delimiter."""
    first = next((line for line in any_lines(path) if delimiter in line), "")
    outside_quotes = re.sub(_ENCLOSED, "x", first)
    return delimiter != "\t" and 0 < outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ")


def _may_be_several_rows(row: _Row, delimiter: str, width: int) -> bool:
    """Whether each of its lines is a whole row, if two stray quotes are taken for text."""
    if len(row.lines) < 2 or width < 2 or any('"' in cell for cell in row.cells):
        return False
    return all(line.count(delimiter) == width - 1 for line in row.lines if line.strip())


def _has_quoted_cells(path: Path) -> bool:
    """Whether a TSV file's quotes enclose its cells, as a spreadsheet's do. In most TSV files they are text.

    They enclose only if no quote stands anywhere else, and the file shows why they were written.
    """
    has_cell_that_needs_them = False
    enclosed = 0
    enclosed_with_comma = 0
    bare_texts = 0
    bare_with_comma = 0
    has_open_quote = False
    tabs_in_a_line = set()

    pending = ""
    for line in any_lines(path):
        if line.strip():
            tabs_in_a_line.add(line.count("\t"))
        pending = f"{pending}\n{line}" if pending else line
        if pending.count('"') % 2:  # A cell may go on in the next line.
            if len(pending) > LONGEST_LINE or not re.search(r'(?:^|\t)"(?:[^"]|"")*+\Z', pending):
                return False
            has_open_quote = True
            continue

        cells = _tsv_cells(pending)
        if cells is None:
            return False
        for cell in cells:
            if cell.startswith('"'):
                enclosed += 1
                enclosed_with_comma += "," in cell
                has_cell_that_needs_them |= cell == '""' or any(sign in cell[1:-1] for sign in '"\t\n')
            else:
                bare_texts += not _NUMBER.fullmatch(cell)
                bare_with_comma += "," in cell
        pending = ""

    is_each_line_a_row = len(tabs_in_a_line) == 1 and tabs_in_a_line != {0}
    if pending or not enclosed or (has_open_quote and is_each_line_a_row):
        return False
    if has_cell_that_needs_them or (not bare_texts and enclosed > 2):
        return True

    is_as_excel_writes = enclosed == enclosed_with_comma and not bare_with_comma  # It encloses each cell with a comma.
    if is_as_excel_writes and enclosed < _FEWEST_ENCLOSED_COMMAS:
        raise UserError(
            f"{path} has a cell in quotes that may be text, or a spreadsheet's for the comma in it. Remove them if "
            "they are not text, or else save the file as CSV or JSONL."
        )
    return is_as_excel_writes


def _tsv_cells(row: str) -> list[str] | None:
    """Returns its cells with their quotes, or None if it has a quote that encloses no cell."""
    if '"' not in row:
        return row.split("\t")
    cells = []
    position = 0
    while position < len(row):
        if not (cell := _TSV_CELL.match(row, position)):
            return None
        cells.append(cell[1] or cell[2])
        position = cell.end()
    return cells
