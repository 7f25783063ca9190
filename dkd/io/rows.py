"""Reads the rows of a JSON, JSONL, CSV or Parquet file, compressed or not, each with its place for messages."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dkd.errors import UserError, first_line
from dkd.io.delimited import read_cells
from dkd.io.lines import COMPRESSIONS, any_lines, files_named, opened, read_text

Row = tuple[dict[str, Any], str]
FORMATS = (".json", ".jsonl", ".csv", ".tsv")
GUARDED_COLUMNS = "apostrophe_added_to"
"""In a table that dkd wrote, this column names the cells of its row that have an apostrophe of dkd's."""
_PARQUET_ROWS_AT_A_TIME = 64
"""A file does not say how large its rows are once their repeated values are written out."""
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TableRow(dict[str, Any]):
    """A row of a CSV or TSV file. An empty cell is absent from it, so it also knows its file's columns."""

    def __init__(self, cells: dict[str, str], columns: list[str]) -> None:
        super().__init__(cells)
        self.columns = columns


def columns_of(row: dict[str, Any]) -> list[str]:
    return list(filter(None, row.columns)) if isinstance(row, TableRow) else list(row)


def column_name(title: str) -> str:
    """As a table's row has it."""
    return "_".join(title.lower().split())


def suffix(path: Path) -> str:
    """Of its format, without that of its compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def items(content: Any, path: Path) -> Iterator[Row]:
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield row, f"{path}, item {number}"


def read_rows(path: Path, kind: str = "row", rows_in: Callable[[Any, Path], Iterator[Row]] = items) -> Iterator[Row]:
    """`kind` is what messages call a row, and `rows_in` finds the rows of a JSON file's content."""

    def json_rows(path: Path) -> Iterator[Row]:
        return rows_in(read_json(path), path)

    readers = dict(zip(FORMATS, (json_rows, _jsonl_rows, _csv_rows, _csv_rows), strict=True))
    if suffix(path) not in readers:
        raise UserError(f"{path} is not a {', '.join(readers)} file. End its name with its format.")
    place = None
    for row, place in readers[suffix(path)](path):
        if not isinstance(row, dict):
            raise UserError(f"{place}: expected a JSON object for each {kind}. Check that this is a {kind} file.")
        yield row, place
    if place is None:
        raise UserError(f"{path} has no {kind}s. Check that it is the right file.")


def tables_named(folder: Path, stem: str) -> list[Path]:
    """The files there that `read_table` takes, with this name before their suffixes."""
    return files_named(folder, [f"{stem}{form}" for form in (*FORMATS, ".parquet")])


def read_table(path: Path, kind: str = "row") -> Iterator[Row]:
    """Each row of a JSON, JSONL, CSV, TSV or Parquet file, compressed or not, with its place for messages."""
    return _parquet_rows(path) if suffix(path) == ".parquet" else read_rows(path, kind)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # Slow to import, and seldom needed.

    with opened(path) as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_ROWS_AT_A_TIME)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, row in enumerate(rows, 1):
                yield row, f"{path}, row {number}"
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}). Copy it again.") from None


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 0)


def _parse(text: str, path: Path, lines_before: int) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: the key or id {key!r} is repeated in one object. Keep one of them.")
        return mapping

    start = f"{path}, from line {lines_before + 1}"
    try:
        content = json.loads(text, object_pairs_hook=unique)
        if _SURROGATE.search(text):
            json.dumps(content, ensure_ascii=False).encode()
        return content
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end]
        raise UserError(f"{start}: half of an escaped character ends {near!r}. Fix or remove it.") from None
    except json.JSONDecodeError as error:
        remedy = "With an object a line, end its name with .jsonl" if error.msg == "Extra data" else "Fix it there"
        place = f"{path}, line {lines_before + error.lineno}, column {error.colno}"
        raise UserError(f"{place}: not valid JSON ({error.msg}). {remedy}.") from None
    except (RecursionError, ValueError) as error:
        fault = "is nested too deeply" if isinstance(error, RecursionError) else "has a number with too many digits"
        raise UserError(f"{start}: the JSON {fault}. Fix it there.") from None


def _jsonl_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(any_lines(path), 1):
        if line.strip():
            yield _parse(line, path, number - 1), f"{path}, line {number}"


def _csv_rows(path: Path) -> Iterator[Row]:
    """The first line that is not blank names the columns, and shows what separates them."""
    first = next((line for line in any_lines(path) if line.strip()), "")
    delimiter, header = max(",;\t", key=first.count), list[str]()
    for cells, place in read_cells(path, delimiter):
        if not header:
            header = list(map(column_name, cells))
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{place}: the column {twice[0]} is repeated. Keep one of them.")
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place} has {len(cells)} cells, and the header {len(header)}. The first line must name the "
                f"columns, and a cell with {delimiter!r} in it needs quotes."
            )
        else:
            named = zip(header, cells, strict=False)
            filled = {name: cell for name, cell in named if cell.strip()}
            yield TableRow(_without_guards(filled), header), place


def _without_guards(cells: dict[str, str]) -> dict[str, str]:
    """Takes away the apostrophes that dkd itself put before text that a spreadsheet would take for a formula."""
    guarded = cells.pop(GUARDED_COLUMNS, "").split()
    return {name: cell.removeprefix("'") if name in guarded else cell for name, cell in cells.items()}
