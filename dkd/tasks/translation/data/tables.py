"""Reads sentence pairs from two columns of a table, and monolingual text from one."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dkd.api import DelimitedFile, EmptyTable, TableRow, UserError, file_format, read_table, warn_once
from dkd.tasks.translation.data.headers import ColumnChooser, ColumnIndices, text_column
from dkd.tasks.translation.data.localization import po_pairs, tmx_pairs

Pair = tuple[str, str]
"""A source sentence and its target."""
_LocatedCells = tuple[list[str], str]
"""A row's cells, and its location in the file for messages."""
_LOCALIZATION_READERS = {".tmx": tmx_pairs, ".po": po_pairs}
_MAX_CAPTION_ROWS = 200
_PAIRS_TO_CHECK_FOR_IDS = 20
_ID = re.compile(r"\d+\.|(?=.*\d)[\w.:/#-]*\w", re.ASCII)
"""This matches a number, or one word in ASCII with a digit in it."""


def read_pair_tables(paths: Sequence[Path], chooser: ColumnChooser) -> Iterator[Pair]:
    """Streams the pairs of a split's tables, which must all have the same columns. Some of them may be empty."""
    first_table = None
    for path in paths:
        table = PairTable(path, chooser)
        pairs = table.pairs()
        first_pair = next(pairs, None)
        if first_pair is None:
            if len(paths) > 1:
                warn_once(f"{path} has no pairs.")
            continue

        first_table = first_table or table
        # A file that was cut into parts has its header only in the first, and the others might be read backwards.
        if table.column_labels != first_table.column_labels:
            raise UserError(
                f"{path} has its pairs in {table.describe_columns()}, and {first_table.path.name} in "
                f"{first_table.describe_columns()}. Give each file of a split the same header."
            )
        yield first_pair
        yield from pairs

    if first_table is None:
        raise UserError(f"{paths[0]} has no pairs. Check that it is the right file.")


def text_cells(path: Path, language: str, *, is_only_column: bool = False) -> Iterator[str]:
    """Streams the text of each row of a table that is in one language.

    With `is_only_column`, a row that has any other column is refused, since that may hold a translation.
    """
    column = None
    for row, location in read_table(path, "text"):
        cells = _language_cells(row)
        if column is None:
            column = text_column(_language_columns(row), language, location)
        if is_only_column and _language_columns(row) != [column]:
            raise UserError(f"{location} does not have just {column}, as the split's first row does. Make them alike.")

        text = cells.get(column)
        if not isinstance(text, str | None):
            raise UserError(f"{location}: {column} should be text.")
        yield text or ""


def has_one_column(path: Path) -> bool:
    """Returns whether the first row of a table has a single cell. A translation memory or a catalogue never has."""
    if file_format(path) in _LOCALIZATION_READERS:
        return False
    row, _ = next(read_table(path, "text"))
    return len(_language_columns(row)) == 1


def _language_columns(row: TableRow) -> list[str]:
    """Returns the names of the `_language_cells`, with those that are empty."""
    cells = _language_cells(row)
    return row.columns if cells is row else list(cells)


def _language_cells(row: TableRow) -> dict[str, Any]:
    """Returns the cells that hold a row's sentences. Hugging Face's data sets nest them under `translation`."""
    return row["translation"] if isinstance(row.get("translation"), dict) else row


class PairTable:
    """A table of sentence pairs. Unlike other tables, a CSV or TSV file of two columns needs no header."""

    def __init__(self, path: Path, chooser: ColumnChooser) -> None:
        self.path = path
        self.chooser = chooser
        self.column_labels: list[str] = []
        """How a message calls the source and the target column. It is filled once `pairs` has begun to read."""

    def pairs(self) -> Iterator[Pair]:
        """Streams the table's pairs."""
        suffix = file_format(self.path)
        if suffix in _LOCALIZATION_READERS:
            yield from _LOCALIZATION_READERS[suffix](self.path, self.chooser.source, self.chooser.target)
            return
        pairs = self._delimited_pairs() if suffix in (".tsv", ".csv") else self._object_pairs()

        # The first pairs are read ahead, to check that a column that dkd chose does not just number the rows.
        try:
            first_pairs = list(islice(pairs, _PAIRS_TO_CHECK_FOR_IDS))
        except EmptyTable:
            return
        if first_pairs and not self.chooser.user_columns:
            self._refuse_column_of_ids(first_pairs)
        yield from chain(first_pairs, pairs)

    def describe_columns(self) -> str:
        """Returns the two columns for a message. A translation memory or a catalogue has none."""
        return f"the columns {' and '.join(self.column_labels)}" if self.column_labels else "its own format"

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
            return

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
        """Streams a JSON, JSONL, Parquet or Arrow file, whose first row shows which keys to read."""
        keys: list[str] = []
        for row, location in read_table(self.path, "pair"):
            cells = _language_cells(row)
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
