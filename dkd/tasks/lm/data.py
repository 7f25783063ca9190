"""The corpus: a table for each split, of chats, prompts with completions, or plain text."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dkd import api
from dkd.tasks.lm import sample
from dkd.tasks.lm.layouts import Row, named_columns
from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.overlap import overlapping, prompt_keys
from dkd.tasks.lm.recipe import LmRecipe

_log = logging.getLogger("dkd")
_ROWS_TO_LOOK_AT = 1000


class LmData(api.DataSpec):
    """A record is a row as `layouts.py` reads it, with its `place` and the keys of its prompts."""

    def __init__(self, recipe: LmRecipe) -> None:
        self.recipe, self.keys = recipe, recipe.data
        self.splits = api.Splits(self.keys.train, self.keys.validation, tuple(self.keys.test))

    def _is_held_out(self, split: str) -> bool:
        return bool(self.keys.holdout) and split == self.splits.validation

    def _found(self, split: str) -> list[Path]:
        stem = self.splits.train if self._is_held_out(split) else split
        return api.tables_named(self.keys.root, stem) if self.keys.root else []

    def has_files(self, split: str) -> bool:
        return bool(self._found(split))

    def path(self, split: str) -> Path:
        if self.keys.root is None:
            raise api.UserError("data.root is not set. Give the folder that holds a file for each split.")
        if not (paths := self._found(split)):
            other = ", or set data.holdout" if split == self.splits.validation else ""
            raise api.UserError(f"{self.keys.root} has no {split}.jsonl or {split}.parquet. Check data.root{other}.")
        if len(paths) > 1:
            raise api.UserError(f"{paths[0]} and {paths[1].name} are both the split {split}. Keep one of them.")
        return paths[0]

    def files(self) -> list[Path]:
        return [self.path(split) for split in (self.splits.train, *self.splits.evaluated)]

    def fetch(self) -> None:
        self.write_sample()
        self.files()

    def write_sample(self) -> None:
        """It needs no network, so whichever stage comes first may write it."""
        if self.keys.corpus and self.keys.root and not self._found(self.splits.train):
            with api.locked(self.keys.root, wait=True):
                if not self._found(self.splits.train):
                    sample.write(self.keys.root)

    def rows(self, split: str) -> tuple[int, int | None]:
        """The first and the end of those in its file."""
        keys = self.keys
        if split == self.splits.train:
            return keys.holdout, keys.holdout + keys.max_examples if keys.max_examples else None
        return 0, keys.holdout if self._is_held_out(split) else keys.max_scored

    def sources(self, split: str, *, required: bool) -> dict[str, api.Source]:
        return {split: api.source_of_file(self.path(split) if required or self._found(split) else None)}

    def check_columns(self) -> None:
        self.write_sample()
        for split in filter(self._found, (self.splits.train, *self.splits.evaluated)):
            rows = list(islice(self._rows(split), _ROWS_TO_LOOK_AT))
            if split == self.splits.train:
                self._refuse_absent_columns(rows)
            records = list(islice(self.read(split), _ROWS_TO_LOOK_AT))
            if not self.recipe.teacher.generate and not any(map(has_reply, records)):
                raise api.UserError(
                    f"{rows[0].place} has no reply, and neither has any of the rows after it. It has: "
                    f"{', '.join(rows[0].cells)}. Check data.columns.completion, or set teacher.generate."
                )

    def _refuse_absent_columns(self, rows: list[Row]) -> None:
        named = named_columns(self.keys.columns)
        absent = {key: name for key, name in named.items() if not any(row.find(name) for row in rows)}

        # A recipe for prompts and completions, such as lm/gsm8k-cpu, serves for a file of chats too.
        if absent.keys() == {"prompt", "completion"} and all(row.find(self.keys.columns.messages) for row in rows):
            return
        if self.recipe.teacher.generate:
            absent.pop("completion", None)
        if rows and absent:
            key, name = next(iter(absent.items()))
            raise api.UserError(
                f"data.columns.{key} is {name}, and {self.path(self.splits.train)} has no such column. "
                f"It has: {', '.join(rows[0].cells)}."
            )

    def log_columns(self, split: str) -> None:
        used: dict[str, None] = {}
        present: dict[str, None] = {}
        for row in islice(self._rows(split), _ROWS_TO_LOOK_AT):
            row.record()
            used |= dict.fromkeys(row.used)
            present |= dict.fromkeys(row.cells)
        unused = [column for column in present if column not in used]
        others = f" Not used: {', '.join(unused)}." if unused else ""
        _log.info(
            f"The split {split} is read from these columns of {self.path(split).name}: {', '.join(used)}.{others}"
        )

    def read(self, split: str, first: int = 0, every: int = 1) -> Iterator[api.Record]:
        """Streams the split's `first` record, and `every` so many after it."""
        is_empty = first == 0
        for row in self._rows(split, first, every):
            is_empty = False
            record = row.record()
            if "text" in record and split == self.splits.train and self.recipe.teacher.generate:
                raise api.UserError(f"{row.place} is plain text, and teacher.generate needs a prompt or a chat.")
            yield record | prompt_keys(record, is_scored=split != self.splits.train) | {"place": row.place}
        if is_empty:
            raise api.UserError(
                f"{self.path(split)} has no rows for the split {split}. Check the file, and data.holdout."
            )

    def _rows(self, split: str, first: int = 0, every: int = 1) -> Iterator[Row]:
        path = self.path(split)
        is_parquet = ".parquet" in path.name.lower()
        rows = islice(api.read_table(path), *self.rows(split))
        for cells, place in islice(rows, first, None, every):
            yield Row(
                _without_nulls(cells) if is_parquet else cells, place, self.keys.columns, self.keys.ignored_fields
            )

    def overlap(
        self, assets: Mapping[str, Path], training: Iterable[api.Record], scored: Iterable[api.Record]
    ) -> np.ndarray:
        return overlapping(training, scored) if self.keys.exclude_overlap else np.empty(0, np.int64)


def has_reply(record: api.Record) -> bool:
    """Whether it has text to predict without a teacher's writing any."""
    return "text" in record or any(message["role"] == ASSISTANT for message in record["messages"][record["first"] :])


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every field that any row's has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return value
