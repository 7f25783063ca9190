"""A method's corpus: a file of rows for each split."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.lines import files_named
from dkd.io.rows import FORMATS, read_rows, suffix
from dkd.sdk.data import DataSpec, Record, Splits
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.method.hooks import Hooks

OWN = "record"
"""The key that holds a method's record, so that its keys cannot clash with the engine's."""


class MethodData(DataSpec):
    def __init__(self, method: Hooks) -> None:
        self.method, self.keys = method, method.recipe.data
        self.splits = Splits(self.keys.train, self.keys.validation, tuple(self.keys.test))
        self._all = [self.splits.train, *self.splits.evaluated]

    def found(self, split: str) -> list[Path]:
        return files_named(self.keys.root, [f"{split}{form}" for form in FORMATS]) if self.keys.root else []

    def path(self, split: str) -> Path:
        if (root := self.keys.root) is None:
            raise UserError("data.root is not set. Give the folder that holds a file for each split.")
        if not (paths := self.found(split)):
            raise UserError(f"{root} has no {split}{' or '.join(FORMATS)}. Check data.root and the splits' names.")
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} are both the split {split}. Keep one of them.")
        return paths[0]

    def files(self) -> list[Path]:
        return list(map(self.path, self._all))

    def settings(self) -> dict[str, Any]:
        """The method's own `data.*` keys."""
        of_dkd = {"data.root", "data.train", "data.validation", "data.test"}
        own = {k: v for k, v in self.method.recipe.flat().items() if k.startswith("data.") and k not in of_dkd}
        return {"task": self.method.recipe.task} | own | {"the task's version": self.method.version}

    def optional_settings(self) -> set[str]:
        return self.method.recipe.keys_at_default()

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        is_here = required or any(map(self.found, self._all))
        return {split: Source(digests.remembered(self.path(split)) if is_here else None)}

    def find_fault(self, split: str, stored: StoredColumn) -> Fault | None:
        """dkd 0.2 dropped the spaces and some apostrophes at the start of a table's cells, and fused some rows."""
        paths = self.found(split)
        if not paths or suffix(paths[0]) not in (".csv", ".tsv"):
            return None
        for number, (then, now) in enumerate(zip_longest(stored.records(split), self.read(split)), 1):
            if then is None or now is None or json.dumps(then[OWN], sort_keys=True) != _as_stored(now[OWN]):
                return Fault(f"It has other text than row {number:,} of {paths[0]} gives now.")
        return None

    def check_columns(self) -> None:
        for split in filter(self.found, self._all):
            self._check_columns(split)

    def _check_columns(self, split: str) -> None:
        """Gives `record` a stand-in for each column that it asks for in vain, to learn of all that are missing."""
        (row, place), missing = next(read_rows(self.path(split))), list[str]()
        while True:
            try:
                self.method.record(dict.fromkeys(missing, "0") | row)
            except KeyError as error:
                if error.args and isinstance(name := error.args[0], str) and name not in (*missing, *row):
                    missing.append(name)
                    continue
            except (ValueError, TypeError, OSError):  # A stand-in may cause it. Any other is told when the row is read.
                pass
            break
        if missing:
            raise UserError(f"{place} has no {' and no '.join(map(repr, missing))}. It has: {', '.join(row)}.")

    def read(self, split: str) -> Iterator[Record]:
        for row, place in read_rows(self.path(split)):
            try:
                yield {OWN: self.method.record(row)}
            except KeyError as error:
                raise UserError(f"{place} has no {error}. It has: {', '.join(row)}.") from None
            except ValueError as error:
                raise UserError(f"{place}: {error}") from None


def _as_stored(record: Any) -> str:
    return json.dumps(json.loads(json.dumps(record)), sort_keys=True)
