"""A method's corpus: a file of rows for each split, against which predictions are graded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.plugin.method import Method, Record
from dkd.rows import FORMATS, read_rows

OWN = "record"
"""The key that holds a method's record, whose own keys then meet none of the engine's."""


@dataclass(frozen=True)
class Files:
    method: Method[Any]

    def found(self, split: str) -> list[Path]:
        root, names = self.method.recipe.data.root, [f"{split}{form}{gz}" for form in FORMATS for gz in ("", ".gz")]
        return [root / name for name in names if (root / name).is_file()] if root else []

    def path(self, split: str) -> Path:
        if (root := self.method.recipe.data.root) is None:
            raise UserError("data.root is not set. Give the folder that holds a file for each split.")
        if not (paths := self.found(split)):
            raise UserError(f"{root} has no {split}{' or '.join(FORMATS)}. Check data.root and the splits' names.")
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} are both the split {split}. Keep one of them.")
        return paths[0]

    def check_columns(self, split: str) -> None:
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

    def records(self, split: str) -> Iterator[Record]:
        for row, place in read_rows(self.path(split)):
            try:
                yield {OWN: self.method.record(row)}
            except KeyError as error:
                raise UserError(f"{place} has no {error}. It has: {', '.join(row)}.") from None
            except ValueError as error:
                raise UserError(f"{place}: {error}") from None


def grades(method: Method[Any], records: Sequence[Record], predictions: Sequence[Any]) -> np.ndarray:
    found = np.array([method.grade(one[OWN], said) for one, said in zip(records, predictions, strict=True)], float)
    if len(outside := found[~((found >= 0) & (found <= 1))]):
        raise UserError(
            f"`grade` gave {outside[0]:g}. It must give 0 to 1, where higher is better. For a loss or a perplexity, "
            "grade by the probability, such as exp(-loss)."
        )
    return found
