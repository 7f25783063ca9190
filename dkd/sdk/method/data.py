"""A method's `DataSpec`: the tables of each split, whose rows the method's `record` turns into records."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.tables import TableRow, file_format
from dkd.sdk.corpus.folder import CorpusFolder
from dkd.sdk.corpus.holdout import Holdout
from dkd.sdk.corpus.overlap import OverlapKeys, find_overlap
from dkd.sdk.corpus.weights import corpus_repeats
from dkd.sdk.data import DataSpec, Record, Splits
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.recipe import Data
from dkd.sdk.stored_column import Fault, StoredColumn

RECORD_KEY = "record"
"""The key under which a method's own record is stored, so that its keys cannot clash with the engine's."""
_HELD_OUT_KEY = "held_out"
"""The key that marks a validation record which was drawn from the training split."""
_CORPUS_SIZES_FILE = "corpora.json"
"""The asset that maps each training corpus, in the cache's order, to its number of records."""
_ALWAYS_ENGINE_KEYS = ("root", "train", "validation", "test", "exclude_overlap")
"""The keys that stay dkd's own if a method declares them again. It may give dkd's other keys a meaning of its own."""


class MethodData(DataSpec):
    """Reads a method's corpus, and declares its `example_key` as what identifies an example.

    The training split is `data.train`, and then each of `data.corpora`. It keeps any records that are held out, so the
    holdout does not shape the teacher's column. `overlap` keeps those out of the batches.
    """

    def __init__(self, method: Hooks) -> None:
        config = method.recipe.data
        self.method = method
        self.config = config
        self.splits = Splits(config.train, config.validation, tuple(config.test))
        self.folder = CorpusFolder.of(config, config.train, self.splits.evaluated)

        self._weights = config.corpus_weights(config.train)
        self._corpora = [config.train, *sorted(self._weights.keys() - {config.train})]
        self._note_holdout()

    def _note_holdout(self) -> None:
        config = self.config
        try:
            is_held_out = self._is_held_out(config.validation) and self.folder.has_table(config.train)
        except (OSError, UserError):  # A run can be reviewed by someone who cannot read its corpus.
            is_held_out = False
        self.splits = Splits(config.train, config.validation, tuple(config.test), is_held_out)

    def _is_held_out(self, split: str) -> bool:
        """Returns whether a split is drawn from the training split. One that the user named must have its own files."""
        is_default_validation = split == self.config.validation == "val"
        return is_default_validation and self.config.is_shared_key("holdout") and self.folder.lacks_table(split)

    def _parts(self, split: str) -> list[str]:
        """Returns the names of the corpus's splits whose files a split is read from."""
        if split == self.splits.train:
            return self._corpora
        return [self.splits.train] if self._is_held_out(split) else [split]

    def _all_parts(self) -> list[str]:
        splits = (self.splits.train, *self.splits.evaluated)
        return list(dict.fromkeys(part for split in splits for part in self._parts(split)))

    def _rows_of(self, part: str) -> Iterator[tuple[TableRow, str]]:
        return self.folder.rows(part, drop_parquet_nulls=True)

    def rows(self, split: str) -> Iterator[tuple[TableRow, str]]:
        """Streams the rows that `read` makes a split's records of, as `record` gets them, with their locations."""
        if self._is_held_out(split):
            return iter(self._held_out_rows)
        return chain.from_iterable(map(self._rows_of, self._parts(split)))

    def read(self, split: str) -> Iterator[Record]:
        marks = {_HELD_OUT_KEY: True} if self._is_held_out(split) else {}
        for row, location in self.rows(split):
            yield self._record(row, location) | marks

    def _record(self, row: TableRow, location: str) -> Record:
        try:
            return {RECORD_KEY: self.method.record(row)}
        except KeyError as error:
            raise _missing_column_error(str(error), row, location) from None
        except ValueError as error:
            raise UserError(f"{location}: {error}") from None

    @cached_property
    def _held_out_rows(self) -> list[tuple[TableRow, str]]:
        train = self.splits.train
        keys: set[str] = set()

        def key_of(row_and_location: tuple[TableRow, str]) -> str:
            key = self._identity(self._record(*row_and_location))
            if len(keys) < 2:
                keys.add(key)
            return key

        rows = Holdout.of(self.config.holdout).select_distinct(self._rows_of(train), key_of)
        if len(keys) < 2:
            raise UserError(
                f"{self.folder.describe(train)} has only one distinct example, so none can be held out for validation. "
                "Add examples, or a split called val."
            )
        return rows

    def _identity(self, record: Record) -> str:
        """Returns a record's `example_key` as JSON text, or the whole record's text if that key is None."""
        key = self.method.example_key(record[RECORD_KEY])
        if key is None:
            return f"record {_canonical_json(record[RECORD_KEY])}"
        return json.dumps(key, sort_keys=True)

    def overlap(self, assets: Mapping[str, Path], training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """Returns the indices of the training records that are held out, or that have a scored record's key."""
        guarded_records = filter(self._must_not_be_trained_on, scored)
        first_record = next(guarded_records, None)
        if first_record is None:  # Then the training records need not be read at all.
            return np.empty(0, np.int64)

        all_records = chain([first_record], guarded_records)
        return find_overlap(training, all_records, lambda record: OverlapKeys([self._identity(record)]))

    def _must_not_be_trained_on(self, scored_record: Record) -> bool:
        if scored_record.get(_HELD_OUT_KEY):
            return True
        return self.config.exclude_overlap and self.method.example_key(scored_record[RECORD_KEY]) is not None

    def save_corpus_sizes(self, folder: Path) -> None:
        """Stores how many records each training corpus has, in the assets of the column that holds the records."""
        if len(self._corpora) > 1:
            sizes = {name: sum(1 for _ in self._rows_of(name)) for name in self._corpora}
            (folder / _CORPUS_SIZES_FILE).write_text(json.dumps(sizes))

    def repeats(self, folder: Path) -> np.ndarray | None:
        """Returns how often an epoch has each training record. `folder` is the one that `save_corpus_sizes` got."""
        if len(self._corpora) == 1:
            return corpus_repeats(list(self._weights.values()), [1])  # A single value stands for all records.
        sizes = json.loads((folder / _CORPUS_SIZES_FILE).read_bytes())
        return corpus_repeats([self._weights[name] for name in sizes], list(sizes.values()))

    def files(self) -> list[Path]:
        return [table for part in self._all_parts() for table in self.folder.tables(part)]

    def fetch(self) -> None:
        self.folder.fetch([*self._corpora, *self.splits.evaluated])
        self._note_holdout()
        super().fetch()  # This refuses a missing table.

    def settings(self) -> dict[str, Any]:
        """Returns the task's name and version, and the `data.*` keys that the method has added to dkd's."""
        recipe = self.method.recipe
        settings: dict[str, Any] = {"task": recipe.task}
        for key, value in recipe.flat().items():
            if key.startswith("data.") and not self._is_engine_key(key.split(".")[1]):
                settings[key] = value
        settings["the task's version"] = self.method.version
        return settings

    def _is_engine_key(self, name: str) -> bool:
        """Returns whether `data.NAME` is dkd's own key. Those choose a split's rows, and change no row's record."""
        return name in _ALWAYS_ENGINE_KEYS or (name in Data.model_fields and self.config.is_shared_key(name))

    def optional_settings(self) -> set[str]:
        return self.method.recipe.keys_at_default()

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        # The corpus counts as absent only if it has no table at all. If it has some, a missing table is an error.
        is_here = required or any(map(self.folder.has_table, self._all_parts()))
        first_part, *other_parts = self._parts(split)
        sources = {split: self.folder.source(first_part, required=is_here)}
        for name in other_parts:
            sources[f"{split}.{name}"] = self.folder.source(name, required=is_here)

        if is_here and self._is_held_out(split):
            sources[split] = Source(digests.of_values([sources[split].digest, "held out", self.config.holdout]))
        return sources

    def check_columns(self) -> None:
        """Refuses a split whose first row lacks any of the `required_columns`, or another that `record` asks for."""
        for part in filter(self.folder.has_table, self._all_parts()):
            row, location = next(self._rows_of(part))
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
        tables = self.folder.find_tables(split)
        is_one_table = len(tables) == 1 and self._parts(split) == [split]  # That release read nothing else.
        if not is_one_table or file_format(tables[0]) not in (".csv", ".tsv"):
            return None

        # If one side has fewer records, None stands in for its missing ones, which is a fault too.
        record_pairs = zip_longest(stored.records(split), self.read(split))
        for row_number, (stored_record, record) in enumerate(record_pairs, 1):
            if stored_record is None or record is None or not _is_same_record(stored_record, record):
                return Fault(f"It has other text than row {row_number:,} of {tables[0]} gives now.")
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
