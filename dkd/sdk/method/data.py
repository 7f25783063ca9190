"""A method's `DataSpec`: a table for each split, whose rows the method's `record` turns into records."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.tables import TableRow, file_format, read_table
from dkd.sdk.corpus.folder import CorpusFolder
from dkd.sdk.corpus.overlap import OverlapKeys
from dkd.sdk.data import DataSpec, Record, Splits
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.stored_column import Fault, StoredColumn

RECORD_KEY = "record"
"""The key under which a method's own record is stored, so that its keys cannot clash with the engine's."""
_ENGINE_KEYS = {"data.root", "data.train", "data.validation", "data.test", "data.exclude_overlap"}
"""dkd's own `data.*` keys, none of which changes a split's records."""


class MethodData(DataSpec):
    """Reads a method's corpus, and declares its `example_key` as what identifies an example."""

    def __init__(self, method: Hooks) -> None:
        config = method.recipe.data
        self.method = method
        self.splits = Splits(config.train, config.validation, tuple(config.test))
        self._all_splits = [self.splits.train, *self.splits.evaluated]
        self._folder = CorpusFolder(config.root)
        if config.exclude_overlap:
            self.overlap_keys = self._example_keys

    def _example_keys(self, record: Record) -> OverlapKeys:
        """Returns the method's `example_key` as JSON text, which is hashable. A key of None overlaps nothing."""
        key = self.method.example_key(record[RECORD_KEY])
        return OverlapKeys([] if key is None else [json.dumps(key, sort_keys=True)])

    def rows(self, split: str) -> Iterator[tuple[TableRow, str]]:
        """Streams the rows of a split's table as the method's `record` gets them, with their locations."""
        return read_table(self._folder.table(split), drop_parquet_nulls=True)

    def read(self, split: str) -> Iterator[Record]:
        for row, location in self.rows(split):
            try:
                record = self.method.record(row)
            except KeyError as error:
                raise _missing_column_error(str(error), row, location) from None
            except ValueError as error:
                raise UserError(f"{location}: {error}") from None
            yield {RECORD_KEY: record}

    def files(self) -> list[Path]:
        return [self._folder.table(split) for split in self._all_splits]

    def settings(self) -> dict[str, Any]:
        """Returns the task's name and version, and the `data.*` keys that the method has added to dkd's."""
        recipe = self.method.recipe
        settings: dict[str, Any] = {"task": recipe.task}
        for key, value in recipe.flat().items():
            if key.startswith("data.") and key not in _ENGINE_KEYS:
                settings[key] = value
        settings["the task's version"] = self.method.version
        return settings

    def optional_settings(self) -> set[str]:
        return self.method.recipe.keys_at_default()

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        # The corpus counts as absent only if it has no table at all. If it has some, a missing table is an error.
        if not required and not any(self._folder.has_table(name) for name in self._all_splits):
            return {split: Source.absent()}
        return {split: Source(digests.cached_file_digest(self._folder.table(split)))}

    def check_columns(self) -> None:
        """Refuses a split whose first row lacks any of the `required_columns`, or another that `record` asks for."""
        for split in filter(self._folder.has_table, self._all_splits):
            row, location = next(self.rows(split))
            missing_columns = [repr(name) for name in self.method.required_columns if name not in row]
            if missing_columns:
                raise _missing_column_error(" and no ".join(missing_columns), row, location)

            try:
                self.method.record(row)
            except KeyError as error:
                raise _missing_column_error(str(error), row, location) from None
            except (ValueError, TypeError, OSError):  # Any other fault is reported when the split is read.
                continue

    def find_fault(self, split: str, stored: StoredColumn) -> Fault | None:
        """Compares the stored records of a CSV or TSV file with the records that reading the file gives now.

        dkd 0.2 dropped the spaces and some apostrophes at the start of a table's cells, and fused some rows.
        """
        path = self._folder.find_table(split)
        if path is None or file_format(path) not in (".csv", ".tsv"):
            return None

        # If one side has fewer records, None stands in for its missing ones, which is a fault too.
        record_pairs = zip_longest(stored.records(split), self.read(split))
        for row_number, (stored_record, record) in enumerate(record_pairs, 1):
            if stored_record is None or record is None or not _is_same_record(stored_record, record):
                return Fault(f"It has other text than row {row_number:,} of {path} gives now.")
        return None


def _missing_column_error(names: str, row: TableRow, location: str) -> UserError:
    """Returns the error for a row that lacks columns. `names` has them already quoted and joined for the message."""
    return UserError(f"{location} has no {names}. It has: {', '.join(row)}.")


def _is_same_record(first: Record, second: Record) -> bool:
    return _canonical_json(first[RECORD_KEY]) == _canonical_json(second[RECORD_KEY])


def _canonical_json(value: Any) -> str:
    """Returns a text that is the same before and after a value is stored, which turns tuples and keys into JSON's."""
    as_stored = json.loads(json.dumps(value))
    return json.dumps(as_stored, sort_keys=True)
