"""Reads and encodes tables, compressed or not, in the format that the end of a file's name gives."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dkd.errors import UserError, first_line
from dkd.io.delimited import DelimitedFile
from dkd.io.lines import COMPRESSIONS, compress_for, encode_lines, files_named, open_decompressed, read_lines, read_text
from dkd.reporting.tables import escape_formula

TABLE_FORMATS = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
"""The formats that can hold any table, as `file_format` gives them. `encode_table` writes these."""
_READABLE_FORMATS = (*TABLE_FORMATS, ".tmx", ".po")

_GUARDED_COLUMNS = "apostrophe_added_to"
"""In a CSV or TSV file that dkd wrote, this column lists the row's cells that `escape_formula` changed."""
_PARQUET_BATCH_ROWS = 64
"""This is small because a file does not say how large its rows are once their repeated values are written out."""
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

JsonRowFinder = Callable[[Any, Path], Iterator[tuple[Any, str]]]
"""A function that takes a JSON file's content and path, and yields its rows with their locations."""


class TableRow(dict[str, Any]):
    """A table's row, as a dictionary from a column's name to its cell."""

    header: list[str] | None = None
    """The header of a CSV or TSV file, and None in the other formats.

    In a row with a header every cell is text, an empty cell is absent, and names are as `normalize_column` gives them.
    """

    @property
    def columns(self) -> list[str]:
        """The names of the row's columns, including the columns whose cells are empty."""
        if self.header is None:
            return list(self)
        return [name for name in self.header if name]


def normalize_column(title: str) -> str:
    """Returns the name that a CSV or TSV row has for a column's title: `Image ID` becomes `image_id`."""
    return "_".join(title.lower().split())


def file_format(path: Path) -> str:
    """Returns the suffix of a file's format, in lower case and without its compression: `.csv` for `a.CSV.gz`."""
    if path.suffix.lower() in COMPRESSIONS:
        path = Path(path.stem)
    return path.suffix.lower()


def tables_named(folder: Path, stem: str) -> list[Path]:
    """Returns the files in `folder` that `read_table` takes, and that have this name before their suffixes."""
    return files_named(folder, [f"{stem}{suffix}" for suffix in _READABLE_FORMATS])


def read_table(
    path: Path, kind: str = "row", *, find_json_rows: JsonRowFinder | None = None, drop_parquet_nulls: bool = False
) -> Iterator[tuple[TableRow, str]]:
    """Streams the rows of a JSON, JSONL, CSV, TSV, Parquet, TMX or PO file, compressed or not.

    Each row comes with its location for messages, such as `train.csv, line 7`. `kind` is what messages call a row. A
    file with no rows is refused.

    A JSON file holds a list of rows, unless `find_json_rows` says where they are in its content. In Parquet all rows
    and nested objects have the same fields, with null for a missing value. `drop_parquet_nulls` leaves those out.
    """
    suffix = file_format(path)
    if suffix == ".json":
        rows = (find_json_rows or _json_list_rows)(read_json(path), path)
    elif suffix == ".jsonl":
        rows = _jsonl_rows(path)
    elif suffix in (".csv", ".tsv"):
        rows = _delimited_rows(path)
    elif suffix == ".parquet":
        rows = _parquet_rows(path, drop_parquet_nulls)
    elif suffix == ".tmx":
        from dkd.io.tmx import tmx_rows  # Only this format needs lxml.

        rows = tmx_rows(path)
    elif suffix == ".po":
        from dkd.io.po import po_rows  # Only this format needs polib.

        rows = po_rows(path)
    else:
        raise UserError(f"{path} is not a {', '.join(_READABLE_FORMATS)} file. End its name with its format.")

    is_empty = True
    for row, location in rows:
        if not isinstance(row, dict):
            raise UserError(f"{location}: expected a JSON object for each {kind}. Check that this is a {kind} file.")
        if not isinstance(row, TableRow):
            row = TableRow(row)
        is_empty = False
        yield row, location
    if is_empty:
        raise UserError(f"{path} has no {kind}s. Check that it is the right file.")


def read_json(path: Path) -> Any:
    """Returns a JSON file's content, compressed or not. Any fault in it becomes a `UserError` that gives its line."""
    return _parse_json(read_text(path), path, first_line_number=1)


def _json_list_rows(content: Any, path: Path) -> Iterator[tuple[Any, str]]:
    rows = content if isinstance(content, list) else [content]
    for item_number, row in enumerate(rows, 1):
        yield row, f"{path}, item {item_number}"


def _jsonl_rows(path: Path) -> Iterator[tuple[Any, str]]:
    for line_number, line in enumerate(read_lines(path, split_at_cr=True), 1):
        if line.strip():
            yield _parse_json(line, path, line_number), f"{path}, line {line_number}"


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    """Parses JSON, and also refuses what `json.loads` lets through: a repeated key, and half of a surrogate pair.

    `first_line_number` is the line of the file at `path` on which `text` begins, for messages.
    """

    def dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            key_counts = Counter(key for key, _ in pairs)
            repeated_key = max(key_counts, key=key_counts.__getitem__)
            raise UserError(f"{path}: the key or id {repeated_key!r} is repeated in one object. Keep one of them.")
        return mapping

    start_location = f"{path}, from line {first_line_number}"
    try:
        content = json.loads(text, object_pairs_hook=dict_without_repeats)
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(content, ensure_ascii=False).encode()  # Only a whole pair can be encoded.
        return content
    except UnicodeEncodeError as error:
        excerpt = error.object[max(error.start - 30, 0) : error.end]
        raise UserError(f"{start_location}: half of an escaped character ends {excerpt!r}. Fix or remove it.") from None
    except json.JSONDecodeError as error:
        remedy = "With an object a line, end its name with .jsonl" if error.msg == "Extra data" else "Fix it there"
        location = f"{path}, line {first_line_number + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{location}: not valid JSON ({error.msg}). {remedy}.") from None
    except RecursionError:
        raise UserError(f"{start_location}: the JSON is nested too deeply. Fix it there.") from None
    except ValueError:  # Python refuses to convert an integer of thousands of digits.
        raise UserError(f"{start_location}: the JSON has a number with too many digits. Fix it there.") from None


def _delimited_rows(path: Path) -> Iterator[tuple[Any, str]]:
    """Streams a CSV or TSV file, whose first line that is not blank names the columns."""
    file = DelimitedFile(path, has_header=True)
    header: list[str] = []
    for cells, location in file.rows():
        if not header:
            header = [normalize_column(title) for title in cells]
            repeated_names = [name for name in header if name and header.count(name) > 1]
            if repeated_names:
                raise UserError(f"{location}: the column {repeated_names[0]} is repeated. Keep one of them.")
            continue

        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{location} has {len(cells)} cells, and the header {len(header)}. The first line must name the "
                f"columns, and a cell with {file.delimiter!r} in it needs quotes."
            )

        row = TableRow({name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()})
        row.header = header
        # In a file that dkd wrote, this column names the cells that got an apostrophe, to keep them from being
        # formulas.
        guarded_names = row.pop(_GUARDED_COLUMNS, "").split()
        for name in row.keys() & guarded_names:
            row[name] = row[name].removeprefix("'")
        yield row, location


def _parquet_rows(path: Path, drop_nulls: bool) -> Iterator[tuple[Any, str]]:
    import pyarrow.parquet  # It is slow to import, and seldom needed.

    row_number = 0
    with open_decompressed(path) as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS):
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    row_number += 1
                    cells = _without_nulls(row) if drop_nulls else row
                    yield cells, f"{path}, row {row_number}"
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}). Copy it again.") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def encode_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """Returns the content of a table file, in the format and compression that the path's name ends with.

    A row may lack some of the `columns`. `read_table` gives the same text back.
    """
    suffix = file_format(path)
    if suffix == ".json":
        return encode_lines(path, [json.dumps(rows, ensure_ascii=False)])
    if suffix == ".jsonl":
        return encode_lines(path, (json.dumps(row, ensure_ascii=False) for row in rows))
    if suffix == ".parquet":
        return compress_for(path, _encode_parquet(rows, columns))
    delimiter = "," if suffix == ".csv" else "\t"
    return compress_for(path, _encode_delimited(rows, columns, delimiter))


def _encode_delimited(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], delimiter: str) -> bytes:
    """Encodes a CSV or TSV file for a spreadsheet.

    Text that a spreadsheet would take for a formula gets an apostrophe, and a last column then says which cells did.
    """
    safe_rows = []
    for row in rows:
        safe_row = {name: escape_formula(cell) for name, cell in row.items()}
        guarded_names = [name for name in row if safe_row[name] != row[name]]
        if guarded_names:
            safe_row[_GUARDED_COLUMNS] = " ".join(guarded_names)
        safe_rows.append(safe_row)
    if any(_GUARDED_COLUMNS in row for row in safe_rows):
        columns = [*columns, _GUARDED_COLUMNS]

    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(safe_rows)
    return text.getvalue().encode("utf-8-sig")  # Without the byte order mark, Excel does not read UTF-8.


def _encode_parquet(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    import pyarrow.parquet  # It is slow to import, and seldom needed.

    arrays = {}
    for name in columns:
        cells = [row.get(name) for row in rows]
        try:
            arrays[name] = pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError):  # A column has one type, and ids may mix numbers with text.
            arrays[name] = pyarrow.array([None if cell is None else str(cell) for cell in cells])

    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(arrays), content)
    return content.getvalue()
