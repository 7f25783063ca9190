"""Reads Parquet files, and the Arrow files that the `datasets` library saves.

pyarrow is slow to import and seldom needed, so import this module only where such a file is read.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from dkd.errors import UserError, first_line
from dkd.io.lines import COMPRESSIONS, open_decompressed

_BATCH_ROWS = 64
"""This is small because a file does not say how large its rows are once their repeated values are written out."""
_BUFFER_BYTES = 1 << 20
_RANDOM_ACCESS_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def arrow_rows(
    path: Path, suffix: str, *, drop_nulls: bool, name_labels: bool, skip_columns: Collection[str]
) -> Iterator[tuple[Any, str]]:
    """Streams a file's rows with their locations. `suffix` is its format: `.parquet` or `.arrow`."""
    row_number = 0
    with _open(path, suffix, skip_columns) as (schema, batches):
        label_names = _label_names(schema) if name_labels else {}
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                    row_number += 1
                    location = f"{path}, row {row_number}"
                    for column, names in label_names.items():
                        row[column] = _name_of_label(row[column], names, location)
                    yield _without_nulls(row) if drop_nulls else row, location


def arrow_columns(path: Path, suffix: str) -> list[str]:
    """Returns the names of a file's columns, without reading its rows."""
    with _open(path, suffix) as (schema, _):
        return list(schema.names)


@contextmanager
def _open(
    path: Path, suffix: str, skip_columns: Collection[str] = ()
) -> Iterator[tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]]:
    """Gives a file's schema and its batches. Damage becomes a `UserError`, also when the block meets it."""
    with open_decompressed(path) as file:
        try:
            if suffix == ".parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                schema = _without_columns(table.schema_arrow, skip_columns)
                yield schema, table.iter_batches(_BATCH_ROWS, columns=schema.names if skip_columns else None)
                return

            # Arrow has two formats. `datasets` writes streams, and Feather files allow random access.
            is_stream = file.read(len(_RANDOM_ACCESS_MAGIC)) != _RANDOM_ACCESS_MAGIC
            if is_stream:
                # pyarrow takes a stream that is cut between two batches for a whole one.
                file.seek(-len(_END_OF_STREAM), os.SEEK_END)
                if file.read() != _END_OF_STREAM:
                    raise OSError("its end is missing")
            file.seek(0)

            # In a mapped file, the bytes of a skipped column are never read.
            source = file if path.suffix.lower() in COMPRESSIONS else pyarrow.memory_map(str(path))
            with source:
                if is_stream:
                    reader = pyarrow.ipc.open_stream(source)
                    batches = iter(reader)
                else:
                    reader = pyarrow.ipc.open_file(source)
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                schema = _without_columns(reader.schema, skip_columns)
                yield schema, (_validated(batch.select(schema.names)) for batch in batches)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            format_name = suffix.removeprefix(".").title()
            raise UserError(f"{path} is not a whole {format_name} file ({first_line(error)}). Copy it again.") from None


def _without_columns(schema: pyarrow.Schema, names: Collection[str]) -> pyarrow.Schema:
    return pyarrow.schema([field for field in schema if field.name not in names], schema.metadata)


def _validated(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Checks a batch's offsets. pyarrow trusts those of an Arrow file, so damaged ones would crash the process."""
    batch.validate(full=True)
    return batch


def _label_names(schema: pyarrow.Schema) -> dict[str, list[str]]:
    """Returns the names of the classes in each column that `datasets` marked as a `ClassLabel`, or a list of them."""
    metadata = (schema.metadata or {}).get(b"huggingface")
    try:
        features = json.loads(metadata or "{}").get("info", {}).get("features", {})
        label_names = {}
        for column, feature in features.items():
            item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item_feature, dict) and item_feature.get("_type") == "ClassLabel" and column in schema.names:
                label_names[column] = list(item_feature["names"])
    except (ValueError, LookupError, AttributeError, TypeError):
        raise OSError("its description of the columns is damaged") from None
    return label_names


def _name_of_label(label: Any, names: list[str], location: str) -> Any:
    """Returns the name of a class, or None for -1, with which `datasets` marks a row that has no label."""
    if isinstance(label, list):
        return [_name_of_label(item, names, location) for item in label]
    if not isinstance(label, int):
        return label
    if label >= len(names):
        raise UserError(f"{location} has the label {label}, and the file names only {len(names)} classes.")
    return names[label] if label >= 0 else None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
