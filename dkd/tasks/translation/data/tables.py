"""Reads sentence pairs from two columns of a TSV, CSV, JSON, JSONL or Parquet file."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from dkd.api import DelimitedFile, UserError, file_format, read_table
from dkd.tasks.translation.data.headers import ColumnChooser, ColumnIndices

Pair = tuple[str, str]
"""A source sentence and its target."""
_LocatedCells = tuple[list[str], str]
"""A row's cells, and its location in the file for messages."""
_MAX_CAPTION_ROWS = 200
_PAIRS_TO_CHECK_FOR_IDS = 20
_ID = re.compile(r"\d+\.|(?=.*\d)[\w.:/#-]*\w", re.ASCII)
"""This matches a number, or one word in ASCII with a digit in it."""


class PairTable:
    """A table of sentence pairs. Unlike other tables, a CSV or TSV file of two columns needs no header."""

    def __init__(self, path: Path, chooser: ColumnChooser) -> None:
        self.path = path
        self.chooser = chooser
        self.column_labels: list[str] = []
        """How a message calls the source and the target column. It is filled once `pairs` has begun to read."""

    def pairs(self) -> Iterator[Pair]:
        """Streams the table's pairs."""
        is_delimited = file_format(self.path) in (".tsv", ".csv")
        pairs = self._delimited_pairs() if is_delimited else self._object_pairs()

        # The first pairs are read ahead, to check that a column that dkd chose does not just number the rows.
        first_pairs = list(islice(pairs, _PAIRS_TO_CHECK_FOR_IDS))
        if first_pairs and not self.chooser.user_columns:
            self._refuse_column_of_ids(first_pairs)
        yield from chain(first_pairs, pairs)

    def _refuse_column_of_ids(self, pairs: list[Pair]) -> None:
        """Refuses a column whose cells in these `pairs` all look like row numbers or ids.

        Such a column is chosen by mistake if its title, such as `id` or `sr`, is also a language's code.
        """
        # Text that is the same on both sides, such as a product's code, may look like an id and still be a pair.
        if any(source == target for source, target in pairs):
            return

        for side, language in enumerate((self.chooser.source, self.chooser.target)):
            cells = [pair[side].strip() for pair in pairs]
            if all(_ID.fullmatch(cell) for cell in cells):
                raise UserError(
                    f"{self.path}: the column for {language} has {cells[0]!r} and the like, so it numbers the "
                    "rows. Check data.source and data.target, or set data.columns.source and data.columns.target."
                )

    def _delimited_pairs(self) -> Iterator[Pair]:
        """Streams a CSV or TSV file, whose first row shows which columns to read."""
        file = DelimitedFile(self.path)
        rows = self._without_captions(file.rows())
        first_row = next(rows, None)
        if first_row is None:
            raise UserError(f"{self.path} is empty. Give it a pair a row.")

        first_cells, location = first_row
        width = len(first_cells)
        while width > 2 and not first_cells[width - 1].strip():  # A spreadsheet may add empty columns.
            width -= 1

        columns, has_header = self._choose_columns(first_cells[:width], location)
        if has_header:
            self.column_labels = [repr(first_cells[index]) for index in columns]
        else:
            self.column_labels = [f"number {index + 1}" for index in columns]
            rows = chain([first_row], rows)

        last_index = max(columns)
        for cells, location in rows:
            if len(cells) <= last_index or any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{location} has {len(cells)} cells, and the first row {width}. Remove any {file.delimiter!r} or "
                    "line break inside a sentence, or put that cell in quotes."
                )
            yield cells[columns.source], cells[columns.target]

    def _choose_columns(self, first_cells: list[str], location: str) -> tuple[ColumnIndices, bool]:
        """Returns the two columns to read, and whether the first row is a header."""
        chooser = self.chooser
        columns = chooser.by_number(len(first_cells))
        if columns:
            # The user numbered the columns, so only the look of their first cells can tell a header from a pair.
            return columns, all(chooser.may_be_title(first_cells[index]) for index in columns)

        columns = chooser.by_title(first_cells, location)
        if columns:
            return columns, True

        # A table of two columns needs no header: its first column is the source.
        if len(first_cells) == 2 and not chooser.user_columns and not chooser.may_be_header(first_cells):
            return ColumnIndices(source=0, target=1), False
        raise chooser.no_columns_error(first_cells, location)

    def _without_captions(self, rows: Iterator[_LocatedCells]) -> Iterator[_LocatedCells]:
        """Drops a table's captions: rows of one cell above its header. With no header, such rows are kept as pairs."""
        leading_rows: list[_LocatedCells] = []
        for row in islice(rows, _MAX_CAPTION_ROWS):
            cells, location = row
            filled_count = sum(1 for cell in cells if cell.strip())
            if filled_count <= 1:
                leading_rows.append(row)
                continue

            # This is the first row with several cells. If it is a header, the rows above it were captions.
            if leading_rows and (self.chooser.by_title(cells, location) or self.chooser.may_be_header(cells)):
                return chain([row], rows)
            return chain(leading_rows, [row], rows)
        return chain(leading_rows, rows)

    def _object_pairs(self) -> Iterator[Pair]:
        """Streams a JSON, JSONL or Parquet file, whose first row shows which keys to read."""
        keys: list[str] = []
        for row, location in read_table(self.path, "pair"):
            is_nested = isinstance(row.get("translation"), dict)  # Hugging Face's data sets have this layout.
            cells = row["translation"] if is_nested else row
            if not keys:
                keys = self._choose_keys(list(cells), location)
                self.column_labels = [repr(key) for key in keys]

            source, target = ["" if cells.get(key) is None else cells[key] for key in keys]
            if not (isinstance(source, str) and isinstance(target, str)):
                raise UserError(f"{location}: {keys[0]} and {keys[1]} should both be text.")
            yield source, target

    def _choose_keys(self, titles: list[str], location: str) -> list[str]:
        columns = self.chooser.by_title(titles, location)
        if columns is None:
            raise self.chooser.no_columns_error(titles, location)
        return [titles[columns.source], titles[columns.target]]
