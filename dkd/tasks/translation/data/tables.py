"""Sentence pairs from a table: TSV, CSV, JSON, JSONL or Parquet."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io.delimited import DelimitedFile
from dkd.io.lines import any_lines
from dkd.io.rows import read_table, suffix
from dkd.tasks.translation.data.headers import Wanted

Pair = tuple[str, str]
_Row = tuple[list[str], str]
_Note = Callable[[Sequence[str]], object]
_ROWS_THAT_SHOW_THE_FORM = 200
_PAIRS_THAT_SHOW_IDS = 20
_ID = re.compile(r"\d+\.|(?=.*\d)[\w.:/#-]*\w", re.ASCII)
"""A number, or one word in ASCII with a digit in it."""


def table_pairs(path: Path, wanted: Wanted, note_columns: _Note = lambda _: None) -> Iterator[Pair]:
    """It calls `note_columns` with a description of the two columns that it reads."""
    if suffix(path) in (".tsv", ".csv"):
        pairs = _from_cells(path, wanted, note_columns)
    else:
        pairs = _from_rows(read_table(path, "pair"), wanted, note_columns)

    first_pairs = list(islice(pairs, _PAIRS_THAT_SHOW_IDS))
    if first_pairs and not wanted.columns:
        _refuse_ids(path, first_pairs, wanted)
    yield from chain(first_pairs, pairs)


def _refuse_ids(path: Path, pairs: list[Pair], wanted: Wanted) -> None:
    """A title such as `id`, `no` or `sr` is also a language's code."""
    for side, language in enumerate((wanted.source, wanted.target)):
        if all(_ID.fullmatch(pair[side].strip()) and pair[0] != pair[1] for pair in pairs):
            raise UserError(
                f"{path}: the column for {language} has {pairs[0][side].strip()!r} and the like, so it numbers the "
                "rows. Check data.source and data.target, or set data.columns.source and data.columns.target."
            )


def _from_cells(path: Path, wanted: Wanted, note_columns: _Note) -> Iterator[Pair]:
    delimiter = _delimiter(path)
    rows = _without_titles(DelimitedFile(path).rows(), wanted)
    if not (first := next(rows, None)):
        raise UserError(f"{path} is empty. Give it a pair a row.")

    titles, place = first
    width = len(titles)
    while width > 2 and not titles[width - 1].strip():  # A spreadsheet may add empty columns.
        width -= 1

    indices, has_header = _columns(titles[:width], wanted, place)
    note_columns([repr(titles[index]) if has_header else f"number {index + 1}" for index in indices])

    for cells, place in rows if has_header else chain([first], rows):
        if len(cells) <= max(indices) or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{place} has {len(cells)} cells, and the first row {width}. Remove any {delimiter!r} or line break "
                "inside a sentence, or put that cell in quotes."
            )
        yield cells[indices[0]], cells[indices[1]]


def _columns(titles: list[str], wanted: Wanted, place: str) -> tuple[Sequence[int], bool]:
    """Returns the indices of the source and the target, and whether this first row is a header."""
    given = [wanted.columns.get(role, "") for role in ("source", "target")]
    numbers = [int(number) - 1 for number in given if number.isdecimal()]
    if len(numbers) == 2 and all(0 <= number < len(titles) for number in numbers):
        return numbers, all(wanted.may_be_title(titles[number]) for number in numbers)

    if named := wanted.among(titles, place):
        return named, True
    if len(titles) == 2 and not wanted.columns and not wanted.may_be_header(titles):
        return (0, 1), False
    raise wanted.refuse(place, titles)


def _without_titles(rows: Iterator[_Row], wanted: Wanted) -> Iterator[_Row]:
    """Rows of one cell above a header are titles or comments. With no header, they are pairs with an empty side."""
    above: list[_Row] = []
    for row in islice(rows, _ROWS_THAT_SHOW_THE_FORM):
        cells, place = row
        if sum(bool(cell.strip()) for cell in cells) > 1:
            is_header = bool(above) and (wanted.among(cells, place) or wanted.may_be_header(cells))
            return chain([] if is_header else above, [row], rows)
        above.append(row)
    return chain(above, rows)


def _delimiter(path: Path) -> str:
    """Sentences are full of commas, so it is the one that gives the first rows the same number of cells."""
    lines = [f"{line}\n" for line in islice(any_lines(path), _ROWS_THAT_SHOW_THE_FORM)]
    if suffix(path) == ".tsv" and any("\t" in line for line in lines):
        return "\t"

    def regular_rows(delimiter: str) -> int:
        try:
            widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip()]
        except csv.Error:
            return 0
        return max(Counter(width for width in widths if width > 1).values(), default=0)

    return max("\t;,", key=regular_rows)


def _from_rows(rows: Iterator[tuple[dict[str, Any], str]], wanted: Wanted, note_columns: _Note) -> Iterator[Pair]:
    keys: list[str] = []
    for whole, place in rows:
        row = whole["translation"] if isinstance(whole.get("translation"), dict) else whole
        if not keys:
            titles = list(row)
            if not (indices := wanted.among(titles, place)):
                raise wanted.refuse(place, titles)
            keys = [titles[index] for index in indices]
            note_columns(list(map(repr, keys)))

        source, target = ("" if row.get(key) is None else row[key] for key in keys)
        if not (isinstance(source, str) and isinstance(target, str)):
            raise UserError(f"{place}: {keys[0]} and {keys[1]} should both be text.")
        yield source, target
