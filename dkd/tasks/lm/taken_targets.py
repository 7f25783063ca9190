"""Carries the targets that the teacher gave while it generated to the column of targets, so it need not run again.

They are only a short cut: a sequence whose targets are missing, or are of another format, gets a pass of the teacher.
"""

import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dkd.api import Record, atomic_write, digest, open_column
from dkd.tasks.lm.records import SequenceRecord
from dkd.tasks.lm.target_format import TARGET_STORE, TargetFormat, Targets

_STAMP = "target_stamp"
TAKEN_ARRAYS = (*TARGET_STORE.array_names, _STAMP)
"""The arrays of a reply in the column of replies. The stamp says which format and prompt its targets are for."""


def with_stamp(targets: Targets, target_format: TargetFormat, prompt_ids: list[int]) -> dict[str, np.ndarray]:
    """Returns the `TAKEN_ARRAYS` of a reply."""
    return targets | {_STAMP: _stamp(target_format, prompt_ids)}


def no_targets() -> dict[str, np.ndarray]:
    """Returns the `TAKEN_ARRAYS` of a reply whose targets were not taken."""
    return {
        TARGET_STORE.ids_name: np.zeros((0, 0), np.uint16),
        TARGET_STORE.probs_name: np.zeros((0, 0), np.float32),
        _STAMP: np.zeros(0, np.uint8),
    }


def targets_in_reply(reply: Record, sequence: SequenceRecord, target_format: TargetFormat) -> Targets | None:
    """Returns the targets that a stored reply has for a sequence, as the teacher reads it, or None if it has none."""
    start, stop = sequence["spans"][0]
    if not np.array_equal(reply.get(_STAMP, []), _stamp(target_format, sequence["ids"][:start])):
        return None
    label_count = stop - start  # The student's sequence may be cut before the reply ends.
    if reply["token_ids"][:label_count] != sequence["ids"][start:]:
        return None
    return {name: reply[name][:label_count] for name in TARGET_STORE.array_names}


def _stamp(target_format: TargetFormat, prompt_ids: list[int]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest([target_format.settings(), prompt_ids])), np.uint8)


class ReplyReader:
    """Reads single samples of the column of replies in `folder`. It is quick while their rows do not go back."""

    def __init__(self, folder: Path, array_names: Sequence[str]) -> None:
        self.column = open_column(folder)
        self.array_names = array_names
        self._records: Iterator[Record] = iter(())
        self._record: Record = {}
        self._row: int | None = None

    def read(self, row: int) -> Record:
        """Returns a reply's record with its arrays among the keys, or an empty record if there is no such row."""
        if self._row is None or row < self._row:
            (split,) = self.column.splits
            self._records = self.column.records(split, self.array_names)
            self._row = -1
        while self._row < row:
            self._record = next(self._records, {})
            self._row += 1
        return self._record


class TargetSpool:
    """Holds the targets of the replies of `teacher.generate`, which have no column of their own, for a short while.

    It is a hidden folder beside the column of targets that it is for, with a file for each shard.
    """

    def __init__(self, cache_folder: Path, column_name: str) -> None:
        self.folder = cache_folder / f".{column_name}.taken"

    def write(self, sequences: Sequence[SequenceRecord], targets: Sequence[Targets | None]) -> None:
        """Keeps the targets of a shard's sequences. None stands for those that were not taken."""
        arrays = {}
        for index, sequence_targets in enumerate(targets):
            for name, array in (sequence_targets or {}).items():
                arrays[f"{index}.{name}"] = array
        if arrays:
            with atomic_write(self.path_of(sequences)) as scratch, scratch.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)

    def path_of(self, sequences: Sequence[SequenceRecord]) -> Path:
        """Returns the file for a shard, which is named after all of its sequences."""
        return self.folder / f"{digest([sequence['ids'], sequence['spans']] for sequence in sequences)}.npz"

    @staticmethod
    def read(path: Path) -> dict[int, Targets]:
        """Returns the targets in a shard's file by their sequence's index. A missing or damaged file has none."""
        targets: dict[int, Targets] = {}
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as arrays:
            for key, array in arrays.items():
                index, _, name = key.partition(".")
                targets.setdefault(int(index), {})[name] = array
            return targets
        return {}

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
