"""Reads the cells of a CSV or TSV file, whose delimiter and quoting are found from its content."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dkd.errors import UserError
from dkd.io.lines import MAX_LINE_BYTES, read_lines

_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_TSV_CELL = re.compile(rf'(?:(?P<quoted>{_QUOTED_CELL})|(?P<bare>[^\t"]*+))(?:\t|$)')
_UNCLOSED_LAST_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+\Z')
_NUMBER = re.compile(r"[-+.\deE]*|NA")
_LINES_TO_SNIFF = 200
_MIN_QUOTED_COMMAS = 10
"""A TSV file needs so many quoted cells with a comma to show that Excel wrote the quotes."""

csv.field_size_limit(MAX_LINE_BYTES)


class _ParsedRow(NamedTuple):
    cells: list[str]
    lines: list[str]
    """The lines of the file that the row spans."""
    last_line_number: int


class DelimitedFile:
    """A CSV or TSV file, compressed or not, whose cells are separated by tabs, commas or semicolons.

    A cell's text stays exactly as it is. A file that could be read in two ways is refused. Pass `has_header` if the
    first line that is not blank is known to name the columns.
    """

    def __init__(self, path: Path, *, has_header: bool = False) -> None:
        self.path = path
        self.delimiter = self._sniff_delimiter(has_header)

    def rows(self) -> Iterator[tuple[list[str], str]]:
        """Streams the cells of each row that is not blank, with the row's location for messages."""
        is_quoted = self.delimiter != "\t" or self._has_quoted_tsv_cells()
        width = 0  # The number of cells in the first row that is not blank, once that has been read.
        # The check for stray quotes reads the whole file, so it is made only once, at the first suspicious row.
        has_checked_quotes = False
        for row in self._parse(is_quoted):
            is_blank = not any(cell.strip() for cell in row.cells)
            if not width and not is_blank:
                width = len(row.cells)

            if not has_checked_quotes and self._may_be_several_rows(row, width):
                self._refuse_stray_quotes(row, width, is_quoted)
                has_checked_quotes = True

            if not is_blank:
                yield row.cells, f"{self.path}, line {row.last_line_number}"

    def _lines(self) -> Iterator[str]:
        return read_lines(self.path, split_at_cr=True)

    def _sniff_delimiter(self, has_header: bool) -> str:
        """Returns the delimiter that gives the most rows the same number of cells.

        Sentences are full of commas, so counting each candidate would not do. With a header, only the delimiters in
        the header are candidates.
        """
        candidates = ["\t", ";", ","]  # The earlier one wins a tie.
        if has_header:
            header = next((line for line in self._lines() if line.strip()), "")
            # The header's commonest delimiter comes first. Among equally common ones, the comma now leads.
            delimiters_in_header = [delimiter for delimiter in reversed(candidates) if delimiter in header]
            candidates = sorted(delimiters_in_header, key=header.count, reverse=True) or [","]
        if len(candidates) == 1:
            return candidates[0]

        lines = [f"{line}\n" for line in islice(self._lines(), _LINES_TO_SNIFF)]
        # The last two suffixes are looked at, since the name may end in `.tsv.gz`.
        is_named_tsv = ".tsv" in (suffix.lower() for suffix in self.path.suffixes[-2:])
        if is_named_tsv and "\t" in candidates and any("\t" in line for line in lines):
            return "\t"
        return max(candidates, key=lambda delimiter: _count_regular_rows(lines, delimiter))

    def _parse(self, is_quoted: bool) -> Iterator[_ParsedRow]:
        """Yields each row with the lines that it spans. Unless `is_quoted`, a quote is ordinary text.

        `csv.reader` does not say which lines made a row, so they are recorded as it asks for them.
        """
        row_lines: list[str] = []

        def recorded_lines() -> Iterator[str]:
            for line in self._lines():
                row_lines.append(line)
                yield f"{line}\n"

        reader = csv.reader(
            recorded_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self._has_space_after_delimiter(),
            strict=True,
        )
        try:
            for cells in reader:
                yield _ParsedRow(cells, row_lines.copy(), reader.line_num)
                row_lines.clear()
        except csv.Error as error:
            location = f"{self.path}, line {reader.line_num}"
            raise UserError(f"{location}: not valid CSV ({error}). Check its quotes.") from None

    def _has_space_after_delimiter(self) -> bool:
        """Returns whether the first row is typed as `id, question`. The space then belongs to the delimiter."""
        if self.delimiter == "\t":
            return False
        first_row = next((line for line in self._lines() if self.delimiter in line), "")
        # Each quoted cell becomes a placeholder, so that the delimiters inside it are not counted.
        outside_quotes = re.sub(_QUOTED_CELL, "x", first_row)
        delimiter_count = outside_quotes.count(self.delimiter)
        return delimiter_count > 0 and delimiter_count == outside_quotes.count(f"{self.delimiter} ")

    def _may_be_several_rows(self, row: _ParsedRow, width: int) -> bool:
        """Returns whether each line of the row would be a whole row, if its two quotes were taken for text.

        `width` is the number of cells in a whole row.
        """
        if len(row.lines) < 2 or width < 2 or any('"' in cell for cell in row.cells):
            return False
        return all(line.count(self.delimiter) == width - 1 for line in row.lines if line.strip())

    def _refuse_stray_quotes(self, row: _ParsedRow, width: int, is_quoted: bool) -> None:
        """Refuses a row that may be several, unless another row shows that the file has line breaks in its cells.

        Only the whole file can tell, so it is parsed a second time. `width` is the number of cells in a whole row.
        """
        multiline_rows = (candidate for candidate in self._parse(is_quoted) if len(candidate.lines) > 1)
        if not all(self._may_be_several_rows(candidate, width) for candidate in multiline_rows):
            return

        first_line_number = row.last_line_number - len(row.lines) + 1
        raise UserError(
            f"{self.path}, line {first_line_number}: a cell starts with a quote that is closed "
            f"only on line {row.last_line_number}, which would make one row of several. If the quotes are text, "
            "enclose each such cell and double the quotes inside it. If it is one cell, save the file as JSONL."
        )

    def _has_quoted_tsv_cells(self) -> bool:
        """Returns whether a TSV file's quotes enclose its cells, as a spreadsheet's do. In most files they are text.

        The quotes count as enclosing only if every one does enclose a cell, and the writer had a reason to add them: a
        cell needs them, all text is quoted, or just the cells with a comma are.
        """
        quotes = _survey_quotes(self._lines())
        if quotes is None or quotes.quoted_cells == 0:
            return False

        # If all lines have the same number of tabs, what looks like a cell of several lines is only two stray quotes.
        is_each_line_a_row = len(quotes.tab_counts) == 1 and quotes.tab_counts != {0}
        if quotes.has_multiline_cell and is_each_line_a_row:
            return False

        # One or two quoted cells are too few to show that the writer quotes all text.
        is_all_text_quoted = quotes.bare_texts == 0 and quotes.quoted_cells > 2
        if quotes.has_cell_that_needs_quotes or is_all_text_quoted:
            return True

        # Excel quotes exactly those cells that have a comma.
        is_as_excel_writes = quotes.quoted_cells == quotes.quoted_with_comma and quotes.bare_with_comma == 0
        if is_as_excel_writes and quotes.quoted_cells < _MIN_QUOTED_COMMAS:
            raise UserError(
                f"{self.path} has a cell in quotes that may be text, or a spreadsheet's for the comma in it. Remove "
                "them if they are not text, or else save the file as CSV or JSONL."
            )
        return is_as_excel_writes


def _count_regular_rows(lines: list[str], delimiter: str) -> int:
    """Returns how many rows have the commonest number of cells, among the rows that `delimiter` divides at all."""
    try:
        widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip()]
    except csv.Error:
        return 0
    rows_by_width = Counter(width for width in widths if width > 1)
    return max(rows_by_width.values(), default=0)


@dataclass
class _QuoteSurvey:
    """Counts how a TSV file uses quotes, on the assumption that they enclose cells. A bare cell has no quotes."""

    quoted_cells: int = 0
    quoted_with_comma: int = 0
    bare_texts: int = 0
    """The number of bare cells that are not numbers."""
    bare_with_comma: int = 0
    has_cell_that_needs_quotes: bool = False
    has_multiline_cell: bool = False
    tab_counts: set[int] = field(default_factory=set)
    """The numbers of tabs that the file's lines have."""

    def add_row(self, cells: list[str]) -> None:
        """Counts one row's cells, which still have their enclosing quotes."""
        for cell in cells:
            if cell.startswith('"'):
                self.quoted_cells += 1
                if "," in cell:
                    self.quoted_with_comma += 1
                # A writer has to quote a cell that holds a quote, a tab or a line break, and may quote an empty one.
                if cell == '""' or any(character in cell[1:-1] for character in '"\t\n'):
                    self.has_cell_that_needs_quotes = True
            else:
                if not _NUMBER.fullmatch(cell):
                    self.bare_texts += 1
                if "," in cell:
                    self.bare_with_comma += 1


def _survey_quotes(lines: Iterator[str]) -> _QuoteSurvey | None:
    """Counts the quotes of a whole TSV file. Returns None as soon as it meets a quote that encloses no cell."""
    survey = _QuoteSurvey()
    row = ""
    for line in lines:
        if line.strip():
            survey.tab_counts.add(line.count("\t"))

        row = f"{row}\n{line}" if row else line
        if row.count('"') % 2:  # The last cell may go on in the next line.
            if len(row) > MAX_LINE_BYTES or not _UNCLOSED_LAST_CELL.search(row):
                return None
            survey.has_multiline_cell = True
            continue

        cells = _split_tsv_row(row)
        if cells is None:
            return None
        survey.add_row(cells)
        row = ""

    ends_inside_a_cell = bool(row)
    return None if ends_inside_a_cell else survey


def _split_tsv_row(row: str) -> list[str] | None:
    """Returns a row's cells with their quotes, or None if it has a quote that encloses no cell."""
    if '"' not in row:
        return row.split("\t")

    cells = []
    position = 0
    while position < len(row):
        match = _TSV_CELL.match(row, position)
        if not match:
            return None
        cells.append(match["quoted"] or match["bare"])
        position = match.end()
    return cells
