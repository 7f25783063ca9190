"""Sentence pairs from a table: TSV, CSV, JSON, JSONL or Parquet."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from dkd.config import languages
from dkd.errors import UserError
from dkd.io.rows import QUOTED, any_lines, column_name, csv_cells, read_table, suffix

Pair = tuple[str, str]
_Row = tuple[list[str], str]
_ROLES = (("source", "src", "source_text", "input"), ("target", "tgt", "trg", "target_text", "translation", "output"))
_ROWS_THAT_SHOW_THE_FORM = 200


class Wanted(NamedTuple):
    source: str
    target: str
    columns: Mapping[Any, str]
    """The user's own names or numbers, by role."""

    def among(self, names: Sequence[str]) -> tuple[int, int] | None:
        """The places of the two columns, by their languages or else by their roles."""
        if self.columns:
            own = [column_name(self.columns[role]) for role in ("source", "target")]
            found = [_place(names, [name]) for name in own]
        else:
            found = [_language_place(names, language) for language in self[:2]]
            found = [_place(names, role) for role in _ROLES] if None in found else found
        source, target = found
        return None if source is None or target is None or source == target else (source, target)

    def refuse(self, place: object, names: Sequence[str]) -> UserError:
        wanted = " and ".join(self.columns.values() or self[:2])
        shown = ", ".join(repr(name[:30]) for name in names[:10])
        return UserError(
            f"{place} has no columns for {wanted}. It has: {shown}. Check data.source and data.target, or set "
            "data.columns.source and data.columns.target to the columns' names or numbers."
        )


def _place(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    return next((place for place, name in enumerate(names) if column_name(name) in wanted), None)


def _language_place(names: Sequence[str], language: str) -> int | None:
    codes = [languages.code_of(name) or name for name in names]
    found = languages.among(language, codes)
    return codes.index(found) if found else None


def table_pairs(path: Path, wanted: Wanted) -> Iterator[Pair]:
    if suffix(path) in (".tsv", ".csv"):
        return _from_cells(path, wanted)
    return _from_rows(read_table(path, "pair"), wanted)


def _from_cells(path: Path, wanted: Wanted) -> Iterator[Pair]:
    delimiter = _delimiter(path)
    rows = _without_titles(csv_cells(path, delimiter, quoted=delimiter != "\t" or _is_quoted_tsv(path)), wanted)
    if not (first := next(rows, None)):
        raise UserError(f"{path} is empty. Give it a pair a row.")
    names, place = first
    width = len(names)
    while width > 2 and not names[width - 1].strip():  # A spreadsheet may add empty columns.
        width -= 1
    numbers = [int(one) - 1 for one in map(wanted.columns.get, ("source", "target")) if one and one.isdecimal()]
    is_header = all(map(_is_a_name, names[:width]))
    if len(numbers) == 2 and all(0 <= number < len(names) for number in numbers):
        places, rows = numbers, rows if is_header else chain([first], rows)
    elif named := wanted.among(names):
        places = list(named)
    elif width == 2 and not (wanted.columns or is_header):
        places, rows = [0, 1], chain([first], rows)
    else:
        raise wanted.refuse(place, names)
    for cells, place in rows:
        if len(cells) <= max(places) or any(cell.strip() for cell in cells[max(width, max(places) + 1) :]):
            raise UserError(
                f"{place} has {len(cells)} cells, and the first row {width}. Remove any {delimiter!r} or line break "
                "inside a sentence, or put that cell in quotes."
            )
        yield cells[places[0]], cells[places[1]]


def _without_titles(rows: Iterator[_Row], wanted: Wanted) -> Iterator[_Row]:
    """Rows of one cell above a header are titles or comments. With no header, they are pairs with an empty side."""
    above: list[_Row] = []
    for row in islice(rows, _ROWS_THAT_SHOW_THE_FORM):
        if sum(bool(cell.strip()) for cell in row[0]) > 1:
            is_header = wanted.among(row[0]) or all(_is_a_name(cell) for cell in row[0] if cell.strip())
            return chain([] if is_header else above, [row], rows)
        above.append(row)
    return chain(above, rows)


def _is_a_name(cell: str) -> bool:
    """Of a column. A first row that has nothing else is a header, and no pair."""
    return column_name(cell) in ("id", *chain(*_ROLES)) or languages.code_of(cell) is not None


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


def _is_quoted_tsv(path: Path) -> bool:
    """A spreadsheet encloses every cell that has a quote. Most programs enclose none, and their quotes are text."""
    is_open = False  # A cell with a line break in it.
    for line in any_lines(path):
        if is_open:
            is_open = line.count('"') % 2 == 0
            if not is_open and not line.rpartition('"')[2].startswith("\t") and not line.endswith('"'):
                return False
        elif '"' in line:
            for cell in line.split("\t"):
                if '"' in cell and not QUOTED.fullmatch(cell):
                    is_open = QUOTED.fullmatch(f'{cell}"') is not None and line.endswith(cell)
                    if not is_open:
                        return False
    return not is_open


def _from_rows(rows: Iterator[tuple[dict[str, Any], str]], wanted: Wanted) -> Iterator[Pair]:
    keys: list[str] = []
    for whole, place in rows:
        row = whole["translation"] if isinstance(whole.get("translation"), dict) else whole
        if not keys:
            if not (places := wanted.among(names := list(row))):
                raise wanted.refuse(place, names)
            keys = [names[one] for one in places]
        source, target = (row.get(key) or "" for key in keys)
        if not (isinstance(source, str) and isinstance(target, str)):
            raise UserError(f"{place}: {keys[0]} and {keys[1]} should both be text.")
        yield source, target
