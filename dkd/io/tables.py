"""Reads and encodes tables, compressed or not, in the format that the end of a file's name gives."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io.delimited import DelimitedFile
from dkd.io.documents import SampleBy, document_rows
from dkd.io.lines import (
    COMPRESSIONS,
    MAX_LINE_BYTES,
    compress_for,
    encode_lines,
    files_named,
    open_decompressed,
    read_lines,
    read_text,
)
from dkd.reporting.progress import warn_once
from dkd.reporting.tables import escape_formula

TABLE_FORMATS = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
"""The formats that can hold any table, as `file_format` gives them. `encode_table` writes these."""
NAMED_FORMATS = (*TABLE_FORMATS, ".tmx", ".po")
"""The formats that `tables_named` looks for."""
_ARROW_FORMATS = (".parquet", ".arrow")
_PROBE_BYTES = 100

_GUARDED_COLUMNS = "apostrophe_added_to"
"""In a CSV or TSV file that dkd wrote, this column lists the row's cells that `escape_formula` changed."""
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

JsonRowFinder = Callable[[Any, Path], Iterator[tuple[Any, str]]]
"""A function that takes a JSON file's content and path, and yields its rows with their locations."""


class EmptyTable(UserError):
    """A table has no rows."""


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
    return files_named(folder, [f"{stem}{suffix}" for suffix in NAMED_FORMATS])


def read_table(
    path: Path,
    kind: str = "row",
    *,
    find_json_rows: JsonRowFinder | None = None,
    drop_parquet_nulls: bool = False,
    name_labels: bool = False,
    skip_columns: Collection[str] = (),
    sample_by: SampleBy | None = None,
) -> Iterator[tuple[TableRow, str]]:
    """Streams the rows of a JSON, JSONL, CSV, TSV, Parquet, Arrow, TMX or PO file, compressed or not.

    Each row comes with its location for messages, such as `train.csv, line 7`. `kind` is what messages call a row. A
    file with no rows is refused.

    A JSON file holds a list of rows, unless `find_json_rows` says where they are in its content. In Parquet and Arrow
    all rows and nested objects have the same fields, with null for a missing value. `drop_parquet_nulls` leaves those
    out, `name_labels` gives the name of a `ClassLabel` in place of its number, and `skip_columns` are not even decoded.
    With `sample_by`, a `.txt` file is a table too, whose column is `text`.
    """
    suffix = file_format(path)
    if suffix == ".jsonl" or (suffix == ".json" and _has_an_object_a_line(path)):
        rows = _jsonl_rows(path)
    elif suffix == ".json":
        rows = (find_json_rows or _json_list_rows)(read_json(path), path)
    elif suffix in (".csv", ".tsv"):
        rows = _delimited_rows(path)
    elif suffix in _ARROW_FORMATS:
        from dkd.io.arrow import arrow_rows  # Only these formats need pyarrow.

        rows = arrow_rows(
            path, suffix, drop_nulls=drop_parquet_nulls, name_labels=name_labels, skip_columns=skip_columns
        )
    elif suffix == ".txt" and sample_by:
        rows = document_rows(path, sample_by)
    elif suffix == ".tmx":
        from dkd.io.tmx import tmx_rows  # Only this format needs lxml.

        rows = tmx_rows(path)
    elif suffix == ".po":
        from dkd.io.po import po_rows  # Only this format needs polib.

        rows = po_rows(path)
    else:
        raise UserError(f"{path} is not a {', '.join(NAMED_FORMATS)} file. End its name with its format.")

    is_empty = True
    for row, location in rows:
        if not isinstance(row, dict):
            raise UserError(f"{location}: expected a JSON object for each {kind}. Check that this is a {kind} file.")
        if not isinstance(row, TableRow):
            row = TableRow(row)
        is_empty = False
        yield row, location
    if is_empty:
        raise EmptyTable(f"{path} has no {kind}s. Check that it is the right file.")


def read_tables(paths: Sequence[Path], kind: str = "row", **options: Any) -> Iterator[tuple[TableRow, str]]:
    """Streams the rows of several tables, one file after another, as `read_table` gives them with these `options`.

    Before the first row it refuses files whose columns differ. Some of the files may be empty, but not all.
    """
    if len(paths) == 1:
        yield from read_table(paths[0], kind, **options)
        return

    _refuse_other_columns(paths)
    empty_paths = []
    for path in paths:
        try:
            yield from read_table(path, kind, **options)
        except EmptyTable:
            empty_paths.append(path)

    if len(empty_paths) == len(paths):
        raise EmptyTable(f"{paths[0]} and the files after it have no {kind}s. Check that they are the right files.")
    if empty_paths:
        warn_once(f"{len(empty_paths):,} of {len(paths):,} files have no {kind}s, such as {empty_paths[0]}.")


def _refuse_other_columns(paths: Sequence[Path]) -> None:
    """Refuses tables whose columns differ. JSON rows may omit fields, so those need only share a column."""
    first_path = None
    first_columns: list[str] = []
    for path in paths:
        columns = _columns(path)
        if not columns:
            continue
        if first_path is None:
            first_path = path
            first_columns = columns

        may_omit_fields = ".jsonl" in (file_format(first_path), file_format(path))
        if set(columns).isdisjoint(first_columns) or (set(columns) != set(first_columns) and not may_omit_fields):
            raise UserError(
                f"{path} has the columns {', '.join(columns)}, and {first_path.name} has {', '.join(first_columns)}. "
                "The files of a split need the same columns. For different corpora, use data.corpora."
            )


def _columns(path: Path) -> list[str]:
    """Returns a table's columns, or none if it is empty or if finding them would mean reading all of it."""
    suffix = file_format(path)
    if suffix in _ARROW_FORMATS:
        from dkd.io.arrow import arrow_columns  # Only these formats need pyarrow.

        return arrow_columns(path, suffix)
    if suffix not in (".jsonl", ".csv", ".tsv"):
        return []
    try:
        row, _ = next(read_table(path))
    except EmptyTable:
        return []
    return [name for name in row.columns if name != _GUARDED_COLUMNS]


def _has_an_object_a_line(path: Path) -> bool:
    """Returns whether a `.json` file is JSON Lines, as `datasets` writes it: a whole object, and then another."""
    if not path.is_file():  # A pipe can be read only once.
        return False
    with open_decompressed(path) as file:
        first_row = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8).strip()
        has_second_row = file.read(_PROBE_BYTES).lstrip().startswith(b"{")
    return has_second_row and first_row.startswith(b"{") and first_row.endswith(b"}")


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
